#include "runtime/communicator.h"

#include "runtime/check.h"
#include "runtime/memory.h"
#include "runtime/plugins.h"

namespace narrowcast::runtime {

Communicator::Communicator(Device device, const nc_group& group)
    : group_(group), stream_(Stream::create(device)) {
  const DeviceState& state = state_of(device);
  if (state.table.communicator_create == nullptr) {
    refuse("{} has no collectives, so it cannot share a job among {} processes", state.name,
           group.ranks);
  }
  call("joining the ranks", state.table.communicator_create, state.ordinal, &group_, &handle_);
}

Communicator::~Communicator() {
  const DeviceState& state = state_of(stream_.device());
  nc_error ignored;
  state.table.communicator_destroy(state.ordinal, handle_, &ignored);
}

void Communicator::start_sum(const Tensor& values, const Stream& producer) {
  if (values.dtype() != DType::fp32 || !values.is_contiguous() ||
      values.device() != stream_.device()) {
    refuse("all_reduce: the values must be contiguous, fp32 and on {}", stream_.device().name());
  }
  if (values.count() == 0) return;
  const DeviceState& state = state_of(stream_.device());
  stream_.wait(producer);
  use_on(values, stream_);
  call("summing over the ranks", state.table.all_reduce, state.ordinal, handle_, stream_.handle(),
       values.data<float>(), static_cast<size_t>(values.count()));
}

void Communicator::finish() {
  const DeviceState& state = state_of(stream_.device());
  call("summing over the ranks", state.table.communicator_synchronize, state.ordinal, handle_,
       stream_.handle());
}

}  // namespace narrowcast::runtime
