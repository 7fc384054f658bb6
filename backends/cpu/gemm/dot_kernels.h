// A times B transposed, as dot products of their rows. Not in the canonical order.
#pragma once

#include "cpu/gemm/kernels.h"

namespace narrowcast::cpu {

// The most rows of B in one call; a multiple of every kernel's.
inline constexpr int64_t kDotSlab = 48;
// The values that share a scale in CodeRows.
inline constexpr int64_t kCodeGroup = 16;

enum class CodeKind { e4m3fn, e5m2, e2m1 };

// Rows of B that are decoded in registers. Their length is a multiple of kCodeGroup.
struct CodeRows {
  CodeKind kind;
  Tile<const uint8_t> bytes;
  Tile<const float> scales;  // times code_gain(), one per 2^shift values
  int shift;
};

// e4m3fn is decoded as fp16, whose bias is 8 more.
constexpr float code_gain(CodeKind kind) { return kind == CodeKind::e4m3fn ? 256 : 1; }

// Each adds to `sums`, which has A's rows and a column for each row of B.
struct DotKernels {
  void (*values)(Tile<const float> a, Tile<const float> b, Tile<float> sums);
  void (*codes)(Tile<const float> a, const CodeRows& b, Tile<float> sums);  // may be null
};

const DotKernels& dot_kernels();

}  // namespace narrowcast::cpu
