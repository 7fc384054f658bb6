// Sums of tensors over the processes of a job, through the device table's collectives.
#pragma once

#include "narrowcast/tensor.h"

namespace narrowcast::runtime {

// Every rank makes the same calls in the same order.
class Communicator {
 public:
  // Throws InvalidArgument if the device has no collectives.
  Communicator(Device device, const nc_group& group);
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Once the work that `producer` holds now is done, starts to sum contiguous fp32 values in place.
  // The sum runs beside the producer's later work, which must leave the values alone.
  void start_sum(const Tensor& values, const Stream& producer);
  // Waits for the sums that were started.
  void finish();

 private:
  nc_group group_;
  Stream stream_;
  nc_communicator handle_ = nullptr;
};

}  // namespace narrowcast::runtime
