// Rounds or decodes one side of a GEMM into panels, as PanelProduct describes them.
#pragma once

#include "cpu/gemm/operand.h"
#include "cpu/gemm/schedule.h"

namespace narrowcast::cpu {

// Floats that a panel of `count` lines needs, in either layout, rounded to cache lines.
inline int64_t panel_size(int64_t count, int64_t unit, int64_t depth) {
  return formats::round_up(formats::round_up(count, unit) * panel_stride(depth), 16);
}

// The size of even parts of at most `most`, in whole `unit`s, whose count suits the threads.
inline int64_t even_part(int64_t total, int64_t most, int64_t unit, int64_t threads = 1) {
  const int64_t parts = formats::round_up(formats::ceil_div(total, most), threads);
  return formats::round_up(formats::ceil_div(total, parts), unit);
}

class Packer {
 public:
  Packer(const Operand& operand, Side side, const Schedule& schedule);

  int64_t row_stride() const { return row_stride_; }
  // Where a panel's row or column `index`, a multiple of the tile's side, starts.
  int64_t offset(int64_t index, int64_t depth) const {
    return index * (row_stride_ != 0 ? row_stride_ : depth);
  }
  void pack(int64_t batch, const Range& range, float* panel) const;

 private:
  void pack_interleaving(int64_t batch, const Range& range, float* panel) const;
  void pack_transposing(Tile<const float> tile, float* panel) const;

  const Operand& operand_;
  int64_t unit_;
  Interleave interleave_;
  int64_t row_stride_;
};

}  // namespace narrowcast::cpu
