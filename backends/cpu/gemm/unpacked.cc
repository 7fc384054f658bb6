// GEMM for few rows of A. Each value of B is used too seldom to repay packing, so B is read in the
// order in which it lies in memory.
#include <algorithm>

#include "cpu/gemm/drivers.h"
#include "cpu/gemm/operand.h"
#include "cpu/threads.h"

namespace narrowcast::cpu {
namespace {

using formats::ceil_div;

// How much of K the rounded copy of A holds; a multiple of every schedule's depth.
constexpr int64_t kSpan = 8192;
// The dot kernel takes B's rows in threes or fours.
constexpr int64_t kDotSlab = 12;

int64_t a_stride(const GemmSizes& sizes) {
  return panel_stride(formats::round_up(std::min(sizes.k, kSpan), 16));
}

// `a` holds the same part of K as `cols`.
void multiply_by_dots(const GemmJob& job, int64_t batch, Tile<const float> a, const Operand& b,
                      const Range& cols) {
  for (int64_t j = 0; j < cols.count; j += kDotSlab) {
    for (int64_t k = 0; k < cols.depth; k += job.schedule.depth) {
      const Range slab = {cols.first + j, std::min(kDotSlab, cols.count - j), cols.k + k,
                          std::min(job.schedule.depth, cols.depth - k)};
      gemm_kernels().dot({a.data + k, a.rows, slab.depth, a.stride}, b.view(batch, slab),
                         job.output_of(batch).for_chunk(slab.k).at(0, slab.first));
    }
  }
}

void multiply_by_streaming(const GemmJob& job, int64_t batch, Tile<const float> a, const Operand& b,
                           const Range& cols, float* own) {
  const Tile<float> sums = {own, a.rows, cols.count, panel_stride(job.schedule.block)};
  for (int64_t chunk = 0; chunk < cols.depth; chunk += job.schedule.depth) {
    std::fill_n(sums.data, sums.rows * sums.stride, 0.0F);
    const int64_t end = std::min(cols.depth, chunk + job.schedule.depth);
    for (int64_t k = chunk; k < end; k += b.slab_rows()) {
      const Range slab = {cols.first, cols.count, cols.k + k, std::min(b.slab_rows(), end - k)};
      gemm_kernels().stream({a.data + k, a.rows, slab.depth, a.stride}, b.view(batch, slab), sums);
    }
    gemm_kernels().finish(sums.view(),
                          job.output_of(batch).for_chunk(cols.k + chunk).at(0, cols.first));
  }
}

int64_t own_floats(const Schedule& schedule, const GemmSizes& sizes) {
  return schedule.split == Split::stream ? sizes.m * panel_stride(schedule.block) : 0;
}

}  // namespace

int64_t unpacked_workspace(const Schedule& schedule, const GemmSizes& sizes) {
  return sizes.m * a_stride(sizes) + sizes.threads * own_floats(schedule, sizes);
}

void run_unpacked(const GemmJob& job) {
  const GemmSizes& sizes = job.sizes;
  const bool streams = job.schedule.split == Split::stream;
  const Operand a(job.problem, Side::a, false);
  const Operand b(job.problem, Side::b, streams);
  const int64_t stride = a_stride(sizes);
  const int64_t block =
      std::min(job.schedule.block, formats::round_up(ceil_div(sizes.n, sizes.threads), 16));
  run_team(sizes.threads, [&](const Team& team) {
    float* own = job.workspace + sizes.m * stride + team.thread() * own_floats(job.schedule, sizes);
    for (int64_t batch = 0; batch < sizes.batch; ++batch) {
      for (int64_t k = 0; k < sizes.k; k += kSpan) {
        const Tile<const float> rows = {job.workspace, sizes.m, std::min(kSpan, sizes.k - k),
                                        stride};
        team.share(ceil_div(rows.cols, kDeepestChunk), [&](int64_t task) {
          const int64_t at = task * kDeepestChunk;
          a.copy(batch, {0, sizes.m, k + at, std::min(kDeepestChunk, rows.cols - at)},
                 job.workspace + at, stride);
        });
        team.share(ceil_div(sizes.n, block), [&](int64_t task) {
          const Range cols = {task * block, std::min(block, sizes.n - task * block), k, rows.cols};
          streams ? multiply_by_streaming(job, batch, rows, b, cols, own)
                  : multiply_by_dots(job, batch, rows, b, cols);
        });
      }
    }
  });
}

}  // namespace narrowcast::cpu
