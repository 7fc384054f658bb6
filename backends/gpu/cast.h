// quantize, encode and decode, also as the first step of a GEMM.
#pragma once

#include "gpu/groups.h"
#include "gpu/runtime.h"

namespace narrowcast::gpu {

// At most one of `in` and `out` holds codes; the scales belong to that one.
struct CastJob {
  nc_cast cast;
  nc_tensor in;
  nc_tensor out;
  nc_tensor scales = {};
  float* tensor_scale = nullptr;
  int32_t* uncodable = nullptr;
  // The axis along which `out` has unit stride, if the caller knows it. Codes need it.
  int dense_axis = -1;

  // Leaves the fp32 scale of the whole tensor out of the values, and writes it here: one to a
  // group.
  float* factors = nullptr;
  // These make parts of a [batch, rows, cols] tensor into tensors of their own.
  bool is_batch_grouped = false;
  int grouped_axis = -1;
  Groups groups = {};
};

void cast(Queue& queue, const CastJob& job);

}  // namespace narrowcast::gpu
