#include "cpu/gemm/kernels.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/kernels.cc"
#include <hwy/foreach_target.h>  // before highway.h

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {
namespace {

using V = Vec<float>;
constexpr int64_t kWidth = kLanes<float>;
constexpr int64_t kLine = 16;  // floats in a cache line

template <int kRows, int kCols>
using Sums = std::array<std::array<V, kCols>, kRows>;

template <class Io>
HWY_INLINE void finish_vector(V sum, const Output& out, int64_t row, int64_t col, Io io) {
  V start = all(-0.0F);
  if (out.bias != nullptr) start = io.load(out.bias + col);
  if (out.c != nullptr) {
    start = hn::MulAdd(all(out.beta), io.load(out.c + row * out.c_stride + col), start);
  }
  io.store(hn::MulAdd(all(out.alpha), sum, start), out.d + row * out.d_stride + col);
}

HWY_NOINLINE void finish(Tile<const float> sums, const Output& out) {
  for (int64_t r = 0; r < sums.rows; ++r) {
    for_each_vector<float>(sums.cols, [&](int64_t c, auto io) HWY_ATTR NC_INLINE_LAMBDA {
      finish_vector(io.load(sums.row(r) + c), out, r, c, io);
    });
  }
}

// The sums of one register tile. `next` is memory that the following strip will need: a line of it
// is requested every four steps. A function of its own, so that nothing else competes for
// registers.
template <int kRows, int kVectors, int64_t kAStride>
HWY_NOINLINE void sum_tile(const float* HWY_RESTRICT a, const float* HWY_RESTRICT b, int64_t depth,
                           const float* next, float* HWY_RESTRICT result) {
  constexpr int64_t kCols = kVectors * kWidth;
  constexpr int64_t kRowStep = kAStride == 0 ? 1 : kAStride;
  constexpr int64_t kDepthStep = kAStride == 0 ? kRows : 1;
  const Tag<float> d;
  Sums<kRows, kVectors> sums;
  HWY_UNROLL(32)
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(d);
  const auto step = [&]() HWY_ATTR NC_INLINE_LAMBDA {
    std::array<V, kVectors> right;
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) right[v] = hn::Load(d, b + v * kWidth);
    HWY_UNROLL(16)
    for (int r = 0; r < kRows; ++r) {
      const V left = all(a[r * kRowStep]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) accumulate(left, right[v], sums[r][v]);
    }
    a += kDepthStep;
    b += kCols;
  };
  uintptr_t ahead = 0;
  for (; depth >= 4; depth -= 4, ahead += kLine * sizeof(float)) {
    prefetch(next, ahead);
    step();
    step();
    step();
    step();
  }
  HWY_UNROLL(1)
  for (; depth > 0; --depth) step();
  HWY_UNROLL(32)
  for (int i = 0; i < kRows * kVectors; ++i) {
    hn::Store(sums[i / kVectors][i % kVectors], d, result + i * kWidth);
  }
}

// One register tile, at (row, col) of the product.
template <int kRows, int kVectors, int64_t kAStride>
HWY_INLINE void multiply_tile(const PanelProduct& product, const float* a, const float* b,
                              int64_t row, int64_t col, const float* next) {
  constexpr int64_t kCols = kVectors * kWidth;
  const Output out = product.output.at(row, col);
  for (int r = 0; r < kRows; ++r) {
    for (int64_t c = 0; c < kCols; c += kLine)
      prefetch(out.d, (r * out.d_stride + c) * sizeof(float));
  }
  HWY_ALIGN std::array<float, kRows * kCols> sums;
  sum_tile<kRows, kVectors, kAStride>(a, b, product.depth, next, sums.data());
  if (HWY_UNLIKELY(row + kRows > product.rows || col + kCols > product.cols)) {
    return finish({sums.data(), std::min<int64_t>(kRows, product.rows - row),
                   std::min(kCols, product.cols - col), kCols},
                  product.output.at(row, col));
  }
  for (int r = 0; r < kRows; ++r) {
    for (int64_t c = 0; c < kCols; c += kWidth) {
      finish_vector(hn::Load(Tag<float>(), &sums[r * kCols + c]), out, r, c, WholeVector<float>());
    }
  }
}

template <int kRows, int kVectors, int64_t kAStride>
HWY_NOINLINE void multiply_panels(const PanelProduct& product) {
  constexpr int64_t kCols = kVectors * kWidth;
  const int64_t a_strip = kRows * (kAStride == 0 ? product.depth : kAStride);
  const int64_t b_strip = kCols * product.depth;
  const int64_t a_strips = formats::ceil_div(product.rows, kRows);
  const int64_t b_strips = formats::ceil_div(product.cols, kCols);
  const bool a_stays = product.a_strip_stays;
  const int64_t outer_count = a_stays ? a_strips : b_strips;
  const int64_t inner_count = a_stays ? b_strips : a_strips;
  const int64_t strip = a_stays ? a_strip : b_strip;
  const int64_t prefetched = product.depth / 4 * kLine;
  for (int64_t outer = 0; outer < outer_count; ++outer) {
    const float* current = (a_stays ? product.a : product.b) + outer * strip;
    for (int64_t inner = 0; inner < inner_count; ++inner) {
      // The strip that stays comes from a far cache, so the tiles before it fetch it in parts.
      const bool fetches = outer + 1 < outer_count && inner * prefetched < strip;
      const int64_t i = a_stays ? outer : inner;
      const int64_t j = a_stays ? inner : outer;
      multiply_tile<kRows, kVectors, kAStride>(
          product, product.a + i * a_strip, product.b + j * b_strip, i * kRows, j * kCols,
          fetches ? current + strip + inner * prefetched : current);
    }
  }
}

template <int kRows, int kVectors>
void multiply(const PanelProduct& product) {
  constexpr int64_t kShallow = panel_stride(kCanonicalDepth);
  if (product.a_stride == 0) return multiply_panels<kRows, kVectors, 0>(product);
  if (product.a_stride == kShallow) return multiply_panels<kRows, kVectors, kShallow>(product);
  multiply_panels<kRows, kVectors, panel_stride(kDeepestChunk)>(product);
}

template <int64_t kStrip>
void interleave(Tile<const float> tile, float* HWY_RESTRICT target, int64_t strip_stride) {
  // Eight rows at a time: each visit to a strip then fills whole cache lines.
  constexpr int64_t kBand = 8;
  const auto below = static_cast<uintptr_t>(kBand * tile.stride) * sizeof(float);
  for (int64_t top = 0; top < tile.rows; top += kBand) {
    const int64_t bottom = std::min(tile.rows, top + kBand);
    float* strip = target;
    int64_t c = 0;
    for (; c + kStrip <= tile.cols; c += kStrip, strip += strip_stride) {
      for (int64_t r = top; r < bottom; ++r) {
        prefetch(tile.row(r) + c, below);
        std::memcpy(strip + r * kStrip, tile.row(r) + c, kStrip * sizeof(float));
      }
    }
    for (int64_t r = top; r < bottom && c < tile.cols; ++r) {
      for (int64_t i = 0; i < kStrip; ++i) {
        strip[r * kStrip + i] = c + i < tile.cols ? tile.row(r)[c + i] : 0;
      }
    }
  }
}

template <int kRows, int kVectors>
constexpr RegisterTile kTile = {kRows, kVectors* kWidth, multiply<kRows, kVectors>,
                                interleave<kRows>, interleave<kVectors * kWidth>};

// Sums, one row of B and a broadcast value must fit the 32 or 16 vector registers.
#if HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
constexpr std::array kTiles = {kTile<8, 3>, kTile<12, 2>, kTile<6, 4>};
#else
constexpr std::array kTiles = {kTile<6, 2>, kTile<4, 3>};
#endif

// Rows of B beyond its end repeat its last, and their sums are dropped.
template <int kRows, int kCols>
HWY_NOINLINE void dot_tile(Tile<const float> a, Tile<const float> b, const Output& out) {
  Sums<kRows, kCols> sums;
  HWY_UNROLL(16)
  for (int i = 0; i < kRows * kCols; ++i) sums[i / kCols][i % kCols] = all(0.0F);
  std::array<const float*, kCols> b_rows;
  for (int j = 0; j < kCols; ++j) b_rows[j] = b.row(std::min<int64_t>(j, b.rows - 1));
  for_each_vector<float>(a.cols, [&](int64_t k, auto io) HWY_ATTR NC_INLINE_LAMBDA {
    std::array<V, kCols> right;
    HWY_UNROLL(4)
    for (int j = 0; j < kCols; ++j) right[j] = io.load(b_rows[j] + k);
    HWY_UNROLL(4)
    for (int i = 0; i < kRows; ++i) {
      const V left = io.load(a.row(i) + k);
      HWY_UNROLL(4)
      for (int j = 0; j < kCols; ++j) accumulate(left, right[j], sums[i][j]);
    }
  });
  std::array<float, size_t{kRows} * kCols> totals;
  HWY_UNROLL(16)
  for (int i = 0; i < kRows * kCols; ++i) totals[i] = sum_of(sums[i / kCols][i % kCols]);
  finish({totals.data(), kRows, std::min<int64_t>(kCols, b.rows), kCols}, out);
}

void dot(Tile<const float> a, Tile<const float> b, const Output& out) {
  const int64_t b_rows = a.rows <= 2 ? 4 : 3;
  for (int64_t j = 0; j < b.rows; j += b_rows) {
    const Tile<const float> right = {b.row(j), std::min(b_rows, b.rows - j), b.cols, b.stride};
    for (int64_t i = 0; i < a.rows; i += 4) {
      const Tile<const float> left = {a.row(i), a.rows - i, a.cols, a.stride};
      if (left.rows >= 4) dot_tile<4, 3>(left, right, out.at(i, j));
      if (left.rows == 3) dot_tile<3, 3>(left, right, out.at(i, j));
      if (left.rows == 2) dot_tile<2, 4>(left, right, out.at(i, j));
      if (left.rows == 1) dot_tile<1, 4>(left, right, out.at(i, j));
    }
  }
}

template <int kDepth>
HWY_INLINE void stream_rows(Tile<const float> a, Tile<const float> b, int64_t k, Tile<float> sums) {
  const Tag<float> d;
  for (int64_t i = 0; i < a.rows; ++i) {
    std::array<V, kDepth> left;
    for (int s = 0; s < kDepth; ++s) left[s] = all(a.row(i)[k + s]);
    float* HWY_RESTRICT row = sums.row(i);
    for_each_vector<float>(b.cols, [&](int64_t c, auto io) HWY_ATTR NC_INLINE_LAMBDA {
      V sum = hn::LoadU(d, row + c);
      HWY_UNROLL(8)
      for (int s = 0; s < kDepth; ++s) sum = hn::MulAdd(left[s], io.load(b.row(k + s) + c), sum);
      hn::StoreU(sum, d, row + c);
    });
  }
}

void stream(Tile<const float> a, Tile<const float> b, Tile<float> sums) {
  int64_t k = 0;
  for (; k + 4 <= b.rows; k += 4) stream_rows<4>(a, b, k, sums);
  for (; k < b.rows; ++k) stream_rows<1>(a, b, k, sums);
}

}  // namespace

const GemmKernels* kernels_of_target() {
  static constexpr GemmKernels kKernels = {kTiles, dot, stream, finish};
  return &kKernels;
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace narrowcast::cpu {

HWY_EXPORT(kernels_of_target);

const GemmKernels& gemm_kernels() { return *HWY_DYNAMIC_DISPATCH(kernels_of_target)(); }

}  // namespace narrowcast::cpu
#endif
