// This program holds a "hip" plug-in of its own: the shared GPU source on the emulator, with the
// hipBLASLt adapter on its stand-in. NARROWCAST_EMULATED sets the lanes, order and architecture.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "check/check.h"
#include "narrowcast/ops.h"
#include "runtime/plugins.h"

namespace narrowcast::testing {

inline Device a_gpu(const char* name = "hip:0") {
  static const bool is_added = [] {
    nc_error error{};
    runtime::add_plugin(narrowcast_plugin(&error));
    return true;
  }();
  return is_added ? Device(name) : Device();
}

inline Tensor uploaded(const std::vector<float>& values, Sizes shape, const Stream& stream) {
  Tensor tensor = Tensor::empty(shape, DType::fp32, stream);
  tensor.copy_from_host(values.data(), stream);
  return tensor;
}

inline Tensor uploaded_ids(const std::vector<int32_t>& ids, const Stream& stream) {
  Tensor tensor = Tensor::empty({std::ssize(ids)}, DType::int32, stream);
  tensor.copy_from_host(ids.data(), stream);
  return tensor;
}

inline std::vector<float> downloaded(const Tensor& tensor, const Stream& stream) {
  std::vector<float> values(tensor.count());
  tensor.copy_to_host(values.data(), stream);
  return values;
}

}  // namespace narrowcast::testing
