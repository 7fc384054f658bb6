#include "runtime/check.h"
#include "runtime/event.h"
#include "runtime/plugins.h"

namespace narrowcast {
namespace {

using runtime::call;
using runtime::DeviceState;
using runtime::state_of;

// A destructor has nobody to tell of a failure; the device's next call reports it.
std::shared_ptr<void> owned(void* handle, int ordinal,
                            nc_status (*destroy)(int32_t, void*, nc_error*)) {
  return {handle, [=](void* dying) {
            nc_error ignored;
            destroy(ordinal, dying, &ignored);
          }};
}

}  // namespace

Stream Stream::create(Device device) {
  const DeviceState& state = state_of(device);
  nc_stream handle = nullptr;
  call("creating a stream", state.table.stream_create, state.ordinal, &handle);
  Stream stream(device);
  stream.handle_ = owned(handle, state.ordinal, state.table.stream_destroy);
  return stream;
}

Stream Stream::borrow(Device device, void* handle) {
  Stream stream(device);
  stream.handle_ = std::shared_ptr<void>(std::shared_ptr<void>(), handle);
  return stream;
}

void Stream::synchronize() const {
  const DeviceState& state = state_of(device_);
  call("waiting for a stream", state.table.stream_synchronize, state.ordinal, handle());
}

void Stream::wait(const Stream& other) const {
  // Events do not cross between vendors, so there the host waits.
  if (other.device_ != device_) return other.synchronize();
  const DeviceState& state = state_of(device_);
  const runtime::Event event(other);
  call("ordering two streams", state.table.stream_wait, state.ordinal, handle(), event.handle());
}

namespace runtime {

Event::Event(const Stream& stream) : device_(stream.device()) {
  const DeviceState& state = state_of(device_);
  nc_event handle = nullptr;
  call("creating an event", state.table.event_create, state.ordinal, &handle);
  handle_ = owned(handle, state.ordinal, state.table.event_destroy);
  call("recording an event", state.table.event_record, state.ordinal, handle, stream.handle());
}

bool Event::reached() const {
  const DeviceState& state = state_of(device_);
  int32_t reached = 0;
  call("querying an event", state.table.event_query, state.ordinal, handle(), &reached);
  return reached != 0;
}

double Event::seconds_since(const Event& start) const {
  const DeviceState& state = state_of(device_);
  double seconds = 0;
  call("timing", state.table.event_elapsed, state.ordinal, start.handle(), handle(), &seconds);
  return seconds;
}

bool is_capturing(const Stream& stream) {
  const DeviceState& state = state_of(stream.device());
  int32_t capturing = 0;
  call("querying a stream", state.table.stream_capturing, state.ordinal, stream.handle(),
       &capturing);
  return capturing != 0;
}

}  // namespace runtime
}  // namespace narrowcast
