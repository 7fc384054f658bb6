#include "runtime/mock_device.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "runtime/plugins.h"

namespace narrowcast::testing {
namespace {

Mock& mock() { return runtime::immortal<Mock>(); }

struct Event {
  Mock::Queue* queue = nullptr;
  std::shared_ptr<bool> reached;
};

Mock::Queue& queue_of(nc_stream stream) {
  return stream != nullptr ? *static_cast<Mock::Queue*>(stream) : mock().queues.front();
}

void step(Mock::Queue& queue) {
  const auto work = std::move(queue.front());
  queue.pop_front();
  work();
}

void drain(Mock::Queue& queue) {
  while (!queue.empty()) step(queue);
}

void reach(const Event& event) {
  while (!*event.reached) step(*event.queue);
}

nc_status attempt(nc_error* error, const std::function<void()>& action) {
  if (mock().is_lost) {
    std::snprintf(error->message, NC_TEXT_SIZE, "the device is lost");
    return NC_FAILED;
  }
  action();
  return NC_OK;
}

nc_status allocate(int32_t /*device*/, size_t bytes, void** memory, nc_error* error) {
  if (mock().bytes_in_use() + bytes > Mock::kMemory) {
    std::snprintf(error->message, NC_TEXT_SIZE, "the mock is full");
    return NC_OUT_OF_MEMORY;
  }
  return attempt(error, [&] {
    *memory = std::aligned_alloc(256, bytes);
    mock().allocations[*memory] = bytes;
    ++mock().allocation_count;
  });
}

nc_status release(int32_t /*device*/, void* memory, nc_error* error) {
  return attempt(error, [&] {
    for (Mock::Queue& queue : mock().queues) drain(queue);
    if (mock().allocations.erase(memory) == 0) std::abort();  // freed twice
    std::free(memory);
  });
}

nc_device_table make_table() {
  nc_device_table t{};
  t.size = sizeof t;
  t.kind = "mock";
  t.count = [](int32_t* count, nc_error* error) { return attempt(error, [&] { *count = 2; }); };
  t.describe = [](int32_t, nc_device_info* info, nc_error* error) {
    return attempt(error, [&] { info->memory_bytes = Mock::kMemory; });
  };
  t.parallelism = [](int32_t) { return 3; };
  t.allocate = allocate;
  t.release = release;
  t.copy = [](int32_t, nc_stream stream, void* to, const void* from, size_t bytes, int32_t,
              nc_error* error) {
    return attempt(error,
                   [&] { queue_of(stream).emplace_back([=] { std::memcpy(to, from, bytes); }); });
  };
  t.fill = [](int32_t, nc_stream stream, void* to, uint8_t byte, size_t bytes, nc_error* error) {
    return attempt(error,
                   [&] { queue_of(stream).emplace_back([=] { std::memset(to, byte, bytes); }); });
  };
  t.stream_create = [](int32_t, nc_stream* stream, nc_error* error) {
    return attempt(error, [&] {
      *stream = &mock().queues.emplace_back();
      ++mock().live_streams;
    });
  };
  // As on a GPU, the work that a destroyed stream holds still runs.
  t.stream_destroy = [](int32_t, nc_stream, nc_error* error) {
    return attempt(error, [] { --mock().live_streams; });
  };
  t.stream_synchronize = [](int32_t, nc_stream stream, nc_error* error) {
    return attempt(error, [&] { drain(queue_of(stream)); });
  };
  t.stream_wait = [](int32_t, nc_stream stream, nc_event handle, nc_error* error) {
    const Event& event = *static_cast<Event*>(handle);
    return attempt(error, [&] { queue_of(stream).emplace_back([event] { reach(event); }); });
  };
  t.stream_capturing = [](int32_t, nc_stream, int32_t* capturing, nc_error* error) {
    return attempt(error, [&] { *capturing = 0; });
  };
  t.event_create = [](int32_t, nc_event* event, nc_error* error) {
    return attempt(error, [&] {
      *event = new Event;
      ++mock().live_events;
    });
  };
  t.event_destroy = [](int32_t, nc_event event, nc_error*) -> nc_status {
    delete static_cast<Event*>(event);
    --mock().live_events;
    return NC_OK;
  };
  t.event_record = [](int32_t, nc_event handle, nc_stream stream, nc_error* error) {
    return attempt(error, [&] {
      Event& event = *static_cast<Event*>(handle) = {&queue_of(stream), std::make_shared<bool>()};
      event.queue->emplace_back([reached = event.reached] { *reached = true; });
    });
  };
  t.event_query = [](int32_t, nc_event event, int32_t* reached, nc_error* error) {
    return attempt(error, [&] { *reached = *static_cast<Event*>(event)->reached ? 1 : 0; });
  };
  t.event_elapsed = [](int32_t, nc_event, nc_event end, double* seconds, nc_error* error) {
    return attempt(error, [&] {
      reach(*static_cast<Event*>(end));
      *seconds = 0;
    });
  };
  return t;
}

}  // namespace

const nc_device_table& Mock::table() {
  static const nc_device_table table = make_table();
  return table;
}

Mock& Mock::fresh() {
  static const Device device = [] {
    static const nc_plugin plugin = {sizeof plugin, NC_ABI_VERSION, "mock", &table(), nullptr, 0};
    runtime::add_plugin(&plugin);
    return Device("mock:0");
  }();
  mock().is_lost = false;
  for (Queue& queue : mock().queues) drain(queue);
  runtime::state_of(device).allocator.trim();
  mock().allocation_count = 0;
  return mock();
}

void Mock::enqueue(const Stream& stream, std::function<void()> work) {
  queue_of(stream.handle()).push_back(std::move(work));
}

size_t Mock::bytes_in_use() const {
  size_t bytes = 0;
  for (const auto& entry : allocations) bytes += entry.second;
  return bytes;
}

}  // namespace narrowcast::testing
