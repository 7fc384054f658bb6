// One side of a GEMM, read tile by tile as rounded or decoded fp32 values.
#pragma once

#include <optional>

#include "cpu/cast/reader.h"

namespace narrowcast::cpu {

enum class Side { a, b };

// Part of an operand: rows of A or columns of B, and a chunk of K.
struct Range {
  int64_t first;
  int64_t count;
  int64_t k;
  int64_t depth;
};

class Operand {
 public:
  // Whether tiles are cheapest to read with K running down them, as opposed to along their rows.
  static bool prefers_k_down(const nc_problem& problem, Side side);

  Operand(const nc_problem& problem, Side side, bool k_down);
  Operand(const nc_problem& problem, Side side)
      : Operand(problem, side, prefers_k_down(problem, side)) {}

  bool is_k_down() const { return k_down_; }
  // Whether `view` returns the tensor's own memory.
  bool is_plain() const { return keeps_values_ && narrow_->is_direct(); }
  // How many rows to take at a time from a tall tile: few, but whole blocks.
  int64_t slab_rows() const { return slab_rows_; }

  // Valid until this thread's next `view`.
  Tile<const float> view(int64_t batch, const Range& range) const;
  void copy(int64_t batch, const Range& range, float* target, int64_t target_stride) const;

 private:
  Rect rect_of(const Range& range) const;

  bool k_down_;
  bool is_shared_;  // by the whole batch
  bool keeps_values_ = false;
  int64_t slab_rows_;
  std::optional<Reader<float>> narrow_;
  std::optional<Reader<double>> wide_;
  RoundRule<double> to_float_rule_;
};

}  // namespace narrowcast::cpu
