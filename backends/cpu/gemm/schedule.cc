#include "cpu/gemm/schedule.h"

#include <algorithm>

#include "cpu/device.h"
#include "cpu/gemm/operand.h"

namespace narrowcast::cpu {
namespace {

using std::to_string;

// Below this many multiply-adds, waking threads costs more than it saves.
constexpr double kLeastSharedWork = 1 << 18;
constexpr int64_t kMostDotRows = 48;
constexpr int64_t kMostStreamRows = 16;

// The block whose packed form fills `1 / share` of the L2 cache, in multiples of every tile side.
int64_t block_filling(int64_t share, int64_t depth) {
  const auto fits = static_cast<int64_t>(caches().level2 / share / (depth * sizeof(float)));
  return std::max<int64_t>(48, fits / 48 * 48);
}

std::vector<Schedule> unpacked_schedules(const nc_problem& problem, int64_t rows) {
  if (!Operand::prefers_k_down(problem, Side::b)) {
    if (rows > kMostDotRows) return {};
    return {{Split::dot, nullptr, 1024, 48}, {Split::dot, nullptr, 4096, 48}};
  }
  if (rows > kMostStreamRows) return {};
  return {{Split::stream, nullptr, kCanonicalDepth, 1024},
          {Split::stream, nullptr, kCanonicalDepth, 256}};
}

}  // namespace

std::string Schedule::name() const {
  constexpr std::array kSplits = {"share_a", "share_b", "tiles", "dot", "stream"};
  std::string text = kSplits.at(static_cast<size_t>(split));
  if (tile != nullptr) text = text + "_" + to_string(tile->rows) + "x" + to_string(tile->cols);
  return text + "_k" + to_string(depth) + "_b" + to_string(block);
}

GemmSizes::GemmSizes(const nc_problem& problem)
    : batch(problem.tensors[NC_GEMM_D].shape[0]),
      m(problem.tensors[NC_GEMM_D].shape[1]),
      n(problem.tensors[NC_GEMM_D].shape[2]),
      k(problem.tensors[NC_GEMM_A].shape[2]) {
  const double work = static_cast<double>(batch * m * n) * static_cast<double>(k);
  threads = work < kLeastSharedWork ? 1 : problem.parallelism;
}

std::vector<Schedule> schedules_for(const nc_problem& problem) {
  const GemmSizes sizes(problem);
  // The longer side gives more tasks; a batch gives enough without any sharing.
  std::array splits = {Split::share_a, Split::share_b, Split::tiles};
  if (sizes.m > 2 * sizes.n) std::swap(splits[0], splits[1]);
  if (sizes.batch >= std::max(2, sizes.threads)) std::swap(splits[0], splits[2]);

  std::vector<Schedule> schedules;
  const auto tiles = gemm_kernels().tiles;
  for (const RegisterTile& tile : tiles) {
    for (const Split split : splits) {
      const auto add = [&](int64_t depth, int64_t share) {
        const int64_t block = block_filling(share, depth);
        const Schedule schedule = {split, &tile, depth, block};
        if (schedules.empty() || schedules.back() != schedule) schedules.push_back(schedule);
      };
      add(kCanonicalDepth, 2);
      if (&tile != tiles.data()) continue;
      add(kCanonicalDepth, 4);
      if (split != Split::tiles) add(kDeepestChunk, 2);
    }
  }
  const std::vector<Schedule> unpacked = unpacked_schedules(problem, sizes.m);
  const bool leads = !unpacked.empty() && sizes.m <= (unpacked[0].split == Split::dot ? 16 : 4);
  schedules.insert(leads ? schedules.begin() : schedules.end(), unpacked.begin(), unpacked.end());
  return schedules;
}

}  // namespace narrowcast::cpu
