#include <algorithm>
#include <cstring>

#include "formats/groups.h"
#include "formats/scaling.h"
#include "gpu/cast.h"
#include "gpu/gemm.h"
#include "gpu/ops.h"

namespace narrowcast::gpu {
namespace {

constexpr int kLineAlignment = 16;

int significant_bits(const nc_element& e) {
  return e.kind == NC_FLOAT ? e.mantissa_bits + 1 : e.bits - 1;
}

// Whether rounding a tensor of this type to the format changes no value.
bool leaves_alone(const nc_format& format, int dtype) {
  const auto is_type = [&](int type) {
    const nc_element wide = formats::element_of(type);
    return std::memcmp(&format.element, &wide, sizeof wide) == 0;
  };
  return format.levels == 0 && dtype != NC_CODES && dtype != NC_F64 &&
         (is_type(NC_F32) || is_type(dtype));
}

}  // namespace

GemmOperand::GemmOperand(const nc_problem& problem, int side)
    : problem_(problem),
      side_(side),
      values_(problem.tensors[side]),
      cast_(side == NC_GEMM_A ? params_of<nc_gemm_params>(problem).a
                              : params_of<nc_gemm_params>(problem).b) {}

bool GemmOperand::has_tensor_scale_alone() const {
  const nc_scale& scale = format().scales[0];
  return format().levels == 1 && formats::is_applied_in_fp32(format()) &&
         scale.along == NC_WHOLE_AXIS && scale.across == NC_WHOLE_AXIS;
}

bool GemmOperand::is_ready_as(int dtype) const {
  return values_.dtype == dtype && leaves_alone(format(), dtype);
}

bool GemmOperand::is_exact_in(int dtype) const {
  if (dtype == NC_F32 || is_ready_as(dtype)) return true;
  const nc_element& element = format().element;
  const formats::Grid grid = formats::grid_of(element);
  const formats::Grid type = formats::grid_of(formats::element_of(dtype));
  int bits = significant_bits(element);
  double smallest = grid.smallest;
  double highest = std::max(grid.highest, -grid.lowest);
  if (format().levels > 0 && !has_tensor_scale_alone()) {
    const nc_scale& scale = format().scales[0];
    // Stored scales are the caller's, who may have put any fp32 number there.
    const bool is_power =
        scale.type.mantissa_bits == 0 ||
        (!is_encoded() && (scale.rule < NC_SCALE_AMAX || scale.rule == NC_SCALE_POW2));
    // bf16 has fp32's range, so a power of two loses bits only among fp32's subnormals.
    if (is_power) return dtype == NC_BF16 && bits <= type.mantissa_bits + 1;
    bits += significant_bits(scale.type);
    smallest *= formats::grid_of(scale.type).smallest;
    highest *= formats::grid_of(scale.type).highest;
  }
  return bits <= type.mantissa_bits + 1 && smallest >= type.smallest && highest <= type.highest;
}

Lines GemmOperand::lines_of(const nc_tensor& tensor) const {
  return {.data = tensor.data,
          .batch_step = batches() > 1 ? tensor.strides[0] : 0,
          .line_step = tensor.strides[3 - cast_.axis],
          .depth_step = depth() > 1 ? tensor.strides[cast_.axis] : 1};
}

Lines GemmOperand::as_given() const { return lines_of(values_); }

nc_tensor GemmOperand::dense_along_k(int dtype, int64_t depth, int64_t multiple) const {
  nc_tensor tensor = values_;
  tensor.dtype = dtype;
  tensor.shape[cast_.axis] = depth;
  tensor.strides[cast_.axis] = 1;
  tensor.strides[3 - cast_.axis] = formats::round_up(depth, multiple);
  tensor.strides[0] = lines() * tensor.strides[3 - cast_.axis];
  return tensor;
}

Lines GemmOperand::staged_as(int dtype, Queue& queue) const {
  const int width = formats::bytes_of(dtype);
  CastJob job = {.cast = cast_,
                 .in = values_,
                 .out = dense_along_k(dtype, depth(), kLineAlignment / width),
                 .scales = scales(),
                 .tensor_scale = data_of(problem_, side_ + 2),
                 .dense_axis = cast_.axis};
  job.out.data = queue.take<char>(batches() * job.out.strides[0] * width);
  const bool has_parts = formats::is_grouped(problem_.op) && !is_encoded();
  if (has_parts) {
    job.groups = groups_of(problem_);
    if (problem_.op == NC_OP_GEMM_GROUPED_K) {
      job.grouped_axis = cast_.axis;
    } else if (side_ == NC_GEMM_A) {
      job.grouped_axis = 1;
    } else {
      job.is_batch_grouped = true;
    }
  }
  if (dtype != NC_F32 && has_factor()) job.factors = queue.take<float>(job.groups.count + 1);
  cast(queue, job);

  Lines staged = lines_of(job.out);
  staged.factors = job.factors;
  staged.factor_step = has_parts ? 1 : 0;
  return staged;
}

GemmOperand::Codes GemmOperand::encoded_as(const nc_format& format, Queue& queue) const {
  CastJob job = {.cast = cast_,
                 .in = values_,
                 .out = dense_along_k(NC_CODES, depth(), kLineAlignment),
                 .dense_axis = cast_.axis};
  job.cast.format = &format;
  job.out.data = queue.take<char>(batches() * job.out.strides[0]);
  if (format.levels > 0) {
    const int64_t extent = formats::block_extent(format, values_, cast_.axis, cast_.axis);
    job.scales = dense_along_k(NC_CODES, formats::ceil_div(depth(), extent), 1);
    const int64_t count = has_tensor_scale_alone() ? 1 : batches() * job.scales.strides[0];
    job.scales.data = queue.take<char>(count * format.scales[0].type.bits / 8);
  }
  cast(queue, job);
  return {lines_of(job.out), job.scales.data};
}

Groups groups_of(const nc_problem& problem) {
  if (!formats::is_grouped(problem.op)) return {};
  return {data_of<const int32_t>(problem, NC_GEMM_OFFSETS),
          problem.tensors[NC_GEMM_OFFSETS].shape[0], formats::grouped_size(problem)};
}

Output::Output(const nc_problem& problem)
    : d(problem.tensors[NC_GEMM_D].data),
      c(problem.tensors[NC_GEMM_C].data),
      bias(problem.op == NC_OP_GEMM ? data_of(problem, NC_GEMM_BIAS) : nullptr),
      dtype(problem.tensors[NC_GEMM_D].dtype),
      alpha(params_of<nc_gemm_params>(problem).alpha),
      beta(params_of<nc_gemm_params>(problem).beta) {
  std::copy_n(problem.tensors[NC_GEMM_D].strides, 3, d_steps);
  std::copy_n(problem.tensors[NC_GEMM_C].strides, 3, c_steps);
}

}  // namespace narrowcast::gpu
