#pragma once

#include "narrowcast/device.h"
#include "narrowcast/plugin.h"

namespace narrowcast::runtime {

// A point in a stream: the end of the work that it held when the event was made.
class Event {
 public:
  explicit Event(const Stream& stream);

  bool reached() const;
  // Waits for this event.
  double seconds_since(const Event& start) const;
  nc_event handle() const { return handle_.get(); }

 private:
  Device device_;
  std::shared_ptr<void> handle_;
};

// Whether work on the stream is being recorded into a graph instead of run.
bool is_capturing(const Stream& stream);

}  // namespace narrowcast::runtime
