#include "runtime/memory.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "formats/storage.h"
#include "runtime/check.h"
#include "runtime/plugins.h"

namespace narrowcast::runtime {
namespace {

// Leaves room to count a tensor's bits in 64-bit integers.
constexpr int64_t kMostElements = int64_t{1} << 56;

struct ByteRange {
  intptr_t begin;
  intptr_t end;
};

ByteRange bytes_spanned(const nc_tensor& tensor) {
  const Reach reach = reach_of(tensor);
  const auto origin = reinterpret_cast<intptr_t>(tensor.data);
  const int width = formats::bytes_of(tensor.dtype);
  return {origin + reach.begin * width, origin + reach.end * width};
}

// The bytes that a tensor spans when strides that are multiples of `period` are left out.
ByteRange bytes_within_period(nc_tensor tensor, int64_t period) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] * formats::bytes_of(tensor.dtype) % period == 0)
      tensor.shape[axis] = 1;
  }
  return bytes_spanned(tensor);
}

}  // namespace

Reach reach_of(const nc_tensor& tensor) {
  if (formats::element_count(tensor) == 0) return {};
  Reach reach{0, 1};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    int64_t span = 0;
    if (__builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &span) ||
        span > kMostElements || span < -kMostElements) {
      refuse("a stride of {} on an axis of {} overflows", tensor.strides[axis], tensor.shape[axis]);
    }
    (span < 0 ? reach.begin : reach.end) += span;
  }
  return reach;
}

nc_tensor row_major(int dtype, Sizes shape) {
  if (shape.size() > NC_MAX_RANK) {
    refuse("a tensor has {} axes; it may have at most {}", shape.size(), NC_MAX_RANK);
  }
  nc_tensor tensor{};
  tensor.dtype = dtype;
  tensor.rank = static_cast<int>(shape.size());
  int64_t stride = 1;
  for (int axis = tensor.rank; axis-- > 0;) {
    if (shape[axis] < 0) refuse("the shape {} has a negative size", shape_text(shape));
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride) ||
        stride > kMostElements) {
      refuse("the shape {} overflows: a tensor holds at most 2^56 elements", shape_text(shape));
    }
  }
  return tensor;
}

bool overlaps_itself(const nc_tensor& tensor) {
  if (formats::element_count(tensor) == 0) return false;
  // Each stride must step over everything that the smaller ones reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t below = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && std::abs(tensor.strides[other]) <= stride) {
        below += (tensor.shape[other] - 1) * std::abs(tensor.strides[other]);
      }
    }
    if (stride <= below) return true;
  }
  return false;
}

bool same_elements(const Tensor& a, const Tensor& b) {
  if (a.data() != b.data() || a.dtype() != b.dtype() || a.rank() != b.rank()) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape()[axis] != b.shape()[axis]) return false;
    if (a.shape()[axis] > 1 && a.strides()[axis] != b.strides()[axis]) return false;
  }
  return true;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (!a || !b || a.count() == 0 || b.count() == 0) return false;
  const ByteRange first = bytes_spanned(a.description());
  const ByteRange second = bytes_spanned(b.description());
  if (first.end <= second.begin || second.end <= first.begin) return false;
  for (const int64_t stride : a.strides()) {
    const int64_t period = std::abs(stride) * formats::bytes_of(a.description().dtype);
    if (period == 0) continue;
    const ByteRange x = bytes_within_period(a.description(), period);
    const ByteRange y = bytes_within_period(b.description(), period);
    const int64_t gap = ((y.begin - x.begin) % period + period) % period;
    if (gap >= x.end - x.begin && gap + (y.end - y.begin) <= period) return false;
  }
  return true;
}

void use_on(const Tensor& tensor, const Stream& stream) {
  if (Buffer* buffer = Access::buffer(tensor)) buffer->use_on(stream);
}

void fill_bytes(const Tensor& tensor, uint8_t byte, const Stream& stream) {
  if (tensor.count() == 0) return;
  const DeviceState& device = state_of(tensor.device());
  use_on(tensor, stream);
  call("filling memory", device.table.fill, device.ordinal, stream.handle(), tensor.data(), byte,
       static_cast<size_t>(tensor.count()) * formats::bytes_of(tensor.description().dtype));
}

}  // namespace narrowcast::runtime
