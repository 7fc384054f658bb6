// The ways to run a GEMM: which kernel, in what blocks, and how threads split the work.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cpu/gemm/kernels.h"
#include "narrowcast/plugin.h"

namespace narrowcast::cpu {

enum class Split {
  share_a,  // all threads pack a panel of A; each then packs blocks of B and multiplies them
  share_b,  // the same with the roles exchanged
  tiles,    // each thread packs both sides of its own tiles of D, and never waits
  dot,      // few rows, and B is dense along K: no packing
  stream,   // few rows, and B is dense along N: no packing
};

struct Schedule {
  Split split;
  const RegisterTile* tile = nullptr;  // for the splits that pack
  int64_t depth = kCanonicalDepth;     // of a chunk of K
  int64_t block = 0;                   // rows of A or columns of B that one task takes

  bool operator==(const Schedule&) const = default;
  std::string name() const;
  bool is_canonical() const { return split != Split::dot && depth == kCanonicalDepth; }
};

struct GemmSizes {
  int64_t batch, m, n, k;
  int threads;  // that are worth waking

  explicit GemmSizes(const nc_problem& problem);
};

// The schedules that can run the problem, the most promising first.
std::vector<Schedule> schedules_for(const nc_problem& problem);

}  // namespace narrowcast::cpu
