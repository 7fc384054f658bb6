#include "cpu/gemm/operand.h"

#include <algorithm>
#include <cstring>

#include "cpu/op.h"
#include "cpu/scratch.h"

namespace narrowcast::cpu {
namespace {

Source source_of(const nc_problem& problem, Side side) {
  const auto& params = params_of<nc_gemm_params>(problem);
  const nc_tensor* parts = problem.tensors + (side == Side::a ? NC_GEMM_A : NC_GEMM_B);
  return {side == Side::a ? params.a : params.b, parts[0], parts[1], parts[2]};
}

bool rounds_nothing(const Source& source) {
  const int dtype = source.values.dtype;
  if (dtype == NC_CODES || dtype == NC_F64 || source.cast.format->levels > 0) return false;
  const auto is = [&](int type) {
    const nc_element element = formats::element_of(type);
    return std::memcmp(&source.cast.format->element, &element, sizeof element) == 0;
  };
  return is(NC_F32) || is(dtype);
}

}  // namespace

bool Operand::prefers_k_down(const nc_problem& problem, Side side) {
  const Source source = source_of(problem, side);
  const nc_tensor& t = source.values;
  // Random bits are drawn along the operand's own rows, whatever its strides.
  const bool draws = source.cast.rounding == NC_ROUND_STOCHASTIC && t.dtype != NC_CODES;
  const bool is_column_major =
      t.strides[1] == 1 && t.shape[1] > 1 && (t.strides[2] != 1 || t.shape[2] == 1);
  return (side == Side::b) != (is_column_major && !draws);
}

Operand::Operand(const nc_problem& problem, Side side, bool k_down) : k_down_(k_down) {
  const Source source = source_of(problem, side);
  const nc_format& format = *source.cast.format;
  const Layout layout =
      Layout::for_matrices(source.cast, source.values, source.scales, k_down != (side == Side::b));
  is_shared_ = source.values.shape[0] == 1;
  slab_rows_ = formats::round_up(32, has_small_blocks(layout) ? layout.rows().extent : 1);
  if (needs_double(format, source.values.dtype, NC_F32)) {
    wide_.emplace(source, layout, problem.parallelism);
    to_float_rule_ = RoundRule<double>::to_output(format, NC_F32);
  } else {
    narrow_.emplace(source, layout, problem.parallelism);
    keeps_values_ = rounds_nothing(source);
  }
}

Rect Operand::rect_of(const Range& range) const {
  return k_down_ ? Rect{range.k, range.first, range.depth, range.count}
                 : Rect{range.first, range.k, range.count, range.depth};
}

Tile<const float> Operand::view(int64_t batch, const Range& range) const {
  const Rect rect = rect_of(range);
  if (is_plain()) return narrow_->fetch(is_shared_ ? 0 : batch, rect, nullptr, 0);
  thread_local Scratch<float> scratch;
  const int64_t stride = formats::round_up(rect.cols, 16) | 16;  // an odd number of cache lines
  float* tile = scratch.get(rect.rows * stride);
  copy(batch, range, tile, stride);
  return {tile, rect.rows, rect.cols, stride};
}

void Operand::copy(int64_t batch, const Range& range, float* target, int64_t target_stride) const {
  const Rect rect = rect_of(range);
  const int64_t plane = is_shared_ ? 0 : batch;
  const Storage floats = {target, NC_F32, formats::element_of(NC_F32)};
  if (wide_) {
    thread_local Scratch<double> scratch;
    const Tile<double> tile = {scratch.get(rect.rows * rect.cols), rect.rows, rect.cols, rect.cols};
    wide_->read(plane, rect, tile.data, tile.stride);
    round_kernels<double>().round(to_float_rule_, {tile.view(), tile});
    move_kernels<double>().store(tile.view(), floats, 0, target_stride, 1);
  } else if (keeps_values_) {
    const Tile<const float> tile = narrow_->fetch(plane, rect, target, target_stride);
    if (tile.data != target) move_kernels<float>().store(tile, floats, 0, target_stride, 1);
  } else {
    narrow_->read(plane, rect, target, target_stride, {.goes_down = true});
  }
}

}  // namespace narrowcast::cpu
