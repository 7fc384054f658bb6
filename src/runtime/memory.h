// Where a tensor's elements lie.
#pragma once

#include "narrowcast/tensor.h"

namespace narrowcast::runtime {

// Element offsets from the tensor's pointer: the lowest, and one past the highest.
struct Reach {
  int64_t begin = 0;
  int64_t end = 0;
};
Reach reach_of(const nc_tensor& tensor);

// Validates a shape, and lays it out row-major.
nc_tensor row_major(int dtype, Sizes shape);

// Whether two indices may name one element.
bool overlaps_itself(const nc_tensor& tensor);
bool same_elements(const Tensor& a, const Tensor& b);
// May answer yes for views that interleave in unusual ways; never for columns of one matrix.
bool may_overlap(const Tensor& a, const Tensor& b);

// Tells the allocator that work on `stream` is about to touch the tensor.
void use_on(const Tensor& tensor, const Stream& stream);
// Sets every byte of a contiguous tensor.
void fill_bytes(const Tensor& tensor, uint8_t byte, const Stream& stream);

}  // namespace narrowcast::runtime
