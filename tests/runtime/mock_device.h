// Devices "mock:0" and "mock:1". Their streams do nothing until someone waits for them, so work
// that is wrongly ordered gives a wrong result every time.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>

#include "narrowcast/device.h"
#include "narrowcast/plugin.h"

namespace narrowcast::testing {

struct Mock {
  using Queue = std::deque<std::function<void()>>;
  static constexpr size_t kMemory = 16 << 20;

  // Adds the plug-in, the first time. Then finishes all work, empties the cache and clears faults.
  static Mock& fresh();
  static const nc_device_table& table();

  void enqueue(const Stream& stream, std::function<void()> work);
  size_t bytes_in_use() const;

  std::map<void*, size_t> allocations;
  std::list<Queue> queues = std::list<Queue>(1);  // the default stream's comes first
  int allocation_count = 0;
  int live_streams = 0;
  int live_events = 0;
  bool is_lost = false;  // every call fails
};

}  // namespace narrowcast::testing
