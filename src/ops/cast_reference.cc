#include "ops/cast_reference.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "formats/philox.h"
#include "formats/scaling.h"
#include "formats/storage.h"

namespace narrowcast::ops::reference {
namespace {

using namespace formats;  // NOLINT(google-build-using-namespace): this file is their plain use

using Position = std::array<int64_t, NC_MAX_RANK>;

// Calls `body(position, index)` with each row-major index. It walks in the order of the tensor's
// memory, since the tuner runs this on whole transposed matrices.
template <class Body>
void for_each_element(const nc_tensor& tensor, const Body& body) {
  Position index_steps{};
  std::vector<int> inner_first;
  for (int64_t axis = tensor.rank, step = 1; axis-- > 0; step *= tensor.shape[axis]) {
    index_steps[axis] = step;
    inner_first.push_back(static_cast<int>(axis));
  }
  std::ranges::stable_sort(inner_first, {},
                           [&](int axis) { return std::abs(tensor.strides[axis]); });
  Position position{};
  for (int64_t index = 0, left = element_count(tensor); left > 0; --left) {
    body(position, index);
    for (const int axis : inner_first) {
      index += index_steps[axis];
      if (++position[axis] < tensor.shape[axis]) break;
      index -= index_steps[axis] * tensor.shape[axis];
      position[axis] = 0;
    }
  }
}

int64_t offset_of(const nc_tensor& tensor, const Position& position) {
  int64_t offset = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) offset += position[axis] * tensor.strides[axis];
  return offset;
}

double load(const nc_tensor& tensor, const Position& position) {
  return load_wide(tensor.data, tensor.dtype, offset_of(tensor, position));
}

class Blocks {
 public:
  Blocks(const nc_cast& cast, const nc_tensor& tensor) {
    grid.rank = tensor.rank;
    for (int axis = tensor.rank; axis-- > 0;) {
      extents_[axis] = block_extent(*cast.format, tensor, cast.axis, axis);
      grid.shape[axis] = ceil_div(tensor.shape[axis], extents_[axis]);
      grid.strides[axis] = count;
      count *= grid.shape[axis];
    }
  }

  // The offset, in a tensor of one number per block, of the block that holds an element.
  int64_t offset_in(const nc_tensor& per_block, const Position& position) const {
    int64_t offset = 0;
    for (int axis = 0; axis < grid.rank; ++axis) {
      const int64_t block = extents_[axis] > 1 ? position[axis] / extents_[axis] : position[axis];
      offset += block * per_block.strides[axis];
    }
    return offset;
  }

  nc_tensor grid{};  // the blocks, numbered row-major
  int64_t count = 1;

 private:
  Position extents_{};
};

double larger_size(double amax, double x) {
  return is_nan(amax) || is_nan(x) ? kNan : larger(amax, magnitude(x));
}

// A wide tensor as elements under scales.
class Rounded {
 public:
  Rounded(const nc_cast& cast, const nc_tensor& x)
      : blocks(cast, x), scaler(*cast.format), cast_(cast), x_(x) {
    if (cast.format->levels == 0) return;
    std::vector<double> maxima(blocks.count);
    double tensor_amax = 0;
    for_each_element(x, [&](const Position& position, int64_t) {
      double& amax = maxima[blocks.offset_in(blocks.grid, position)];
      amax = larger_size(amax, load(x, position));
      tensor_amax = larger_size(tensor_amax, amax);
    });
    if (cast.format->levels == 2) scaler.fit_tensor(tensor_amax);
    for (const double amax : maxima) scales.push_back(scaler.fit_block(amax));
  }

  struct Number {
    double element;
    double value;
  };

  Number at(const Position& position, int64_t index) const {
    const uint16_t noise = cast_.rounding == NC_ROUND_STOCHASTIC ? noise_at(cast_, index) : 0;
    const double x = load(x_, position);
    if (scales.empty()) {
      const double element = round_to(scaler.element, x, cast_.rounding, noise);
      return {element, element};
    }
    const BlockScale& scale = scales[blocks.offset_in(blocks.grid, position)];
    const double element = scaler.to_element(x, scale, cast_.rounding, noise);
    return {element, scaler.to_value(element, scale.stored)};
  }

  Blocks blocks;
  Scaler scaler;
  std::vector<BlockScale> scales;

 private:
  const nc_cast& cast_;
  const nc_tensor& x_;
};

template <class ValueAt>
void write_values(const nc_format& format, const nc_tensor& y, const ValueAt& value_at) {
  const OutputRange range = output_range(format, element_of(y.dtype));
  for_each_element(y, [&](const Position& position, int64_t index) {
    const double value = value_at(position, index);
    const bool is_held = y.dtype == NC_F32 && value >= range.lowest && value <= range.highest &&
                         static_cast<float>(value) == value;
    store_wide(y.data, y.dtype, offset_of(y, position), is_held ? value : to_output(range, value));
  });
}

}  // namespace

void quantize(const nc_cast& cast, const nc_tensor& x, const nc_tensor& y) {
  const Rounded rounded(cast, x);
  write_values(*cast.format, y, [&](const Position& position, int64_t index) {
    return rounded.at(position, index).value;
  });
}

void encode(const nc_cast& cast, const nc_tensor& x, const EncodedParts& out) {
  const nc_format& format = *cast.format;
  const Rounded rounded(cast, x);
  for_each_element(x, [&](const Position& position, int64_t index) {
    store_code(out.codes.data, offset_of(out.codes, position), format.element.bits,
               code_of(format.element, rounded.at(position, index).element));
  });
  if (format.levels == 0) return;
  const nc_element& type = format.scales[0].type;
  for_each_element(rounded.blocks.grid, [&](const Position& block, int64_t index) {
    store_code(out.scales.data, offset_of(out.scales, block), type.bits,
               code_of(type, rounded.scales[index].stored));
  });
  if (format.levels == 2) *static_cast<float*>(out.tensor_scale.data) = rounded.scaler.tensor_scale;
}

void decode(const nc_cast& cast, const EncodedParts& in, const nc_tensor& y) {
  const nc_format& format = *cast.format;
  const Blocks blocks(cast, y);
  Scaler scaler(format);
  if (format.levels == 2) scaler.tensor_scale = *static_cast<const float*>(in.tensor_scale.data);
  const auto read = [](const nc_tensor& codes, const nc_element& type, int64_t offset) {
    return value_of(type, load_code(codes.data, offset, type.bits));
  };
  write_values(format, y, [&](const Position& position, int64_t) {
    const double element = read(in.codes, format.element, offset_of(in.codes, position));
    if (format.levels == 0) return element;
    return scaler.to_value(
        element, read(in.scales, format.scales[0].type, blocks.offset_in(in.scales, position)));
  });
}

}  // namespace narrowcast::ops::reference
