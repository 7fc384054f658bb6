#include "cpu/gemm/solo.h"

#include <algorithm>

#include "cpu/gemm/packer.h"

namespace narrowcast::cpu {
namespace {

// How much of K the unpacked forms round A for at a time; a multiple of every schedule's depth.
constexpr int64_t kSpan = 4096;
// The dot kernel takes B's rows in threes or fours.
constexpr int64_t kDotSlab = 12;

int64_t span_stride(int64_t k) { return panel_stride(formats::round_up(std::min(k, kSpan), 16)); }

}  // namespace

SoloGemm::SoloGemm(const nc_problem& problem, const Schedule& schedule)
    : schedule_(schedule),
      depth_(problem.tensors[NC_GEMM_A].shape[2]),
      a_(problem, Side::a,
         schedule.split == Split::tiles && Operand::prefers_k_down(problem, Side::a)),
      b_(problem, Side::b,
         schedule.split == Split::tiles ? Operand::prefers_k_down(problem, Side::b)
                                        : schedule.split == Split::stream) {}

int64_t SoloGemm::most_rows(const Schedule& schedule) {
  if (schedule.split == Split::dot) return kMostDotRows;
  // A streams past B's block, so it may be longer: each packing of B then serves more work.
  return schedule.split == Split::stream ? kMostStreamRows : 4 * schedule.block;
}

int64_t SoloGemm::workspace(const Schedule& schedule, const GemmSizes& sizes) {
  const int64_t rows = std::min(sizes.m, most_rows(schedule));
  if (schedule.split != Split::tiles) {
    return rows * (span_stride(sizes.k) + panel_stride(schedule.block));
  }
  return panel_size(rows, schedule.tile->rows, schedule.depth) +
         panel_size(std::min(sizes.n, schedule.block), schedule.tile->cols, schedule.depth);
}

void SoloGemm::multiply(int64_t batch, const Rect& part, const Output& output,
                        float* workspace) const {
  if (schedule_.split == Split::tiles) return multiply_packed(batch, part, output, workspace);
  // With few rows each value of B is used too seldom to repay packing, so B is read as it lies.
  const int64_t stride = span_stride(depth_);
  for (int64_t k = 0; k < depth_; k += kSpan) {
    const Tile<const float> a = {workspace, part.rows, std::min(kSpan, depth_ - k), stride};
    a_.copy(batch, {part.row, a.rows, k, a.cols}, workspace, stride);
    if (schedule_.split == Split::dot) {
      multiply_by_dots(batch, a, {part.col, part.cols, k, a.cols}, output.at(part.row, 0));
      continue;
    }
    for (int64_t j = 0; j < part.cols; j += schedule_.block) {
      const Range cols = {part.col + j, std::min(schedule_.block, part.cols - j), k, a.cols};
      multiply_by_streaming(batch, a, cols, output.at(part.row, 0), workspace + a.rows * stride);
    }
  }
}

void SoloGemm::multiply_packed(int64_t batch, const Rect& part, const Output& output,
                               float* a) const {
  const RegisterTile& tile = *schedule_.tile;
  const Packer a_packer(a_, Side::a, schedule_);
  const Packer b_packer(b_, Side::b, schedule_);
  float* b = a + panel_size(part.rows, tile.rows, schedule_.depth);
  const int64_t block = even_part(part.cols, schedule_.block, tile.cols);
  for (int64_t k = 0; k < depth_; k += schedule_.depth) {
    const int64_t depth = std::min(schedule_.depth, depth_ - k);
    a_packer.pack(batch, {part.row, part.rows, k, depth}, a);
    for (int64_t j = 0; j < part.cols; j += block) {
      const Range cols = {part.col + j, std::min(block, part.cols - j), k, depth};
      b_packer.pack(batch, cols, b);
      tile.multiply({a, b, part.rows, cols.count, depth, a_packer.row_stride(), true,
                     output.for_chunk(k).at(part.row, cols.first)});
    }
  }
}

// `a` holds the same part of K as `cols`.
void SoloGemm::multiply_by_dots(int64_t batch, Tile<const float> a, const Range& cols,
                                const Output& output) const {
  for (int64_t j = 0; j < cols.count; j += kDotSlab) {
    for (int64_t k = 0; k < cols.depth; k += schedule_.depth) {
      const Range slab = {cols.first + j, std::min(kDotSlab, cols.count - j), cols.k + k,
                          std::min(schedule_.depth, cols.depth - k)};
      gemm_kernels().dot({a.data + k, a.rows, slab.depth, a.stride}, b_.view(batch, slab),
                         output.for_chunk(slab.k).at(0, slab.first));
    }
  }
}

void SoloGemm::multiply_by_streaming(int64_t batch, Tile<const float> a, const Range& cols,
                                     const Output& output, float* room) const {
  const Tile<float> sums = {room, a.rows, cols.count, panel_stride(schedule_.block)};
  for (int64_t chunk = 0; chunk < cols.depth; chunk += schedule_.depth) {
    std::fill_n(sums.data, sums.rows * sums.stride, 0.0F);
    const int64_t end = std::min(cols.depth, chunk + schedule_.depth);
    for (int64_t k = chunk; k < end; k += b_.slab_rows()) {
      const Range slab = {cols.first, cols.count, cols.k + k, std::min(b_.slab_rows(), end - k)};
      gemm_kernels().stream({a.data + k, a.rows, slab.depth, a.stride}, b_.view(batch, slab), sums);
    }
    gemm_kernels().finish(sums.view(), output.for_chunk(cols.k + chunk).at(0, cols.first));
  }
}

}  // namespace narrowcast::cpu
