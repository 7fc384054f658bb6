// Reading and writing single elements of tensors in memory that the caller can address.
#pragma once

#include "formats/rounding.h"

namespace narrowcast::formats {

NC_PORTABLE int bytes_of(int dtype) {
  if (dtype == NC_F64) return 8;
  if (dtype == NC_F32 || dtype == NC_I32) return 4;
  return dtype == NC_F16 || dtype == NC_BF16 ? 2 : 1;
}

NC_PORTABLE int64_t element_count(const nc_tensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  return count;
}

// Rows of codes are padded to this many codes, so that each starts on a byte.
NC_PORTABLE int codes_per_group(int bits) { return 8 / smaller(8, bits & -bits); }

NC_PORTABLE double load_wide(const void* data, int dtype, int64_t offset) {
  if (dtype == NC_F32) return static_cast<const float*>(data)[offset];
  if (dtype == NC_F64) return static_cast<const double*>(data)[offset];
  return value_of(element_of(dtype), static_cast<const uint16_t*>(data)[offset]);
}

// `value` is one that the type holds.
NC_PORTABLE void store_wide(void* data, int dtype, int64_t offset, double value) {
  if (dtype == NC_F32) {
    static_cast<float*>(data)[offset] = static_cast<float>(value);
  } else if (dtype == NC_F64) {
    static_cast<double*>(data)[offset] = value;
  } else {
    static_cast<uint16_t*>(data)[offset] = static_cast<uint16_t>(code_of(element_of(dtype), value));
  }
}

}  // namespace narrowcast::formats
