#include "cpu/gemm/packer.h"

#include <algorithm>

namespace narrowcast::cpu {

Packer::Packer(const Operand& operand, Side side, const Schedule& schedule)
    : operand_(operand),
      unit_(side == Side::a ? schedule.tile->rows : schedule.tile->cols),
      interleave_(side == Side::a ? schedule.tile->interleave_a : schedule.tile->interleave_b),
      row_stride_(side == Side::a && !operand.is_k_down() ? panel_stride(schedule.depth) : 0) {}

void Packer::pack(int64_t batch, const Range& range, float* panel) const {
  if (operand_.is_k_down()) return pack_interleaving(batch, range, panel);
  const int64_t slab = formats::round_up(row_stride_ != 0 ? operand_.slab_rows() : 16, unit_);
  for (int64_t i = 0; i < range.count; i += slab) {
    const Range part = {range.first + i, std::min(slab, range.count - i), range.k, range.depth};
    float* target = panel + offset(i, range.depth);
    if (row_stride_ == 0) {
      pack_transposing(operand_.view(batch, part), target);
      continue;
    }
    operand_.copy(batch, part, target, row_stride_);
    std::fill(target + part.count * row_stride_,
              target + formats::round_up(part.count, unit_) * row_stride_, 0.0F);
  }
}

void Packer::pack_interleaving(int64_t batch, const Range& range, float* panel) const {
  const int64_t slab = operand_.is_plain() ? range.depth : operand_.slab_rows();
  for (int64_t k = 0; k < range.depth; k += slab) {
    const Range part = {range.first, range.count, range.k + k, std::min(slab, range.depth - k)};
    interleave_(operand_.view(batch, part), panel + k * unit_, unit_ * range.depth);
  }
}

void Packer::pack_transposing(Tile<const float> tile, float* panel) const {
  for (int64_t i = 0; i < tile.rows; i += unit_) {
    const int64_t rows = std::min(unit_, tile.rows - i);
    float* strip = panel + i * tile.cols;
    if (rows < unit_) std::fill_n(strip, unit_ * tile.cols, 0.0F);
    move_kernels<float>().transpose({tile.row(i), rows, tile.cols, tile.stride}, strip, unit_);
  }
}

}  // namespace narrowcast::cpu
