#include "cpu/gemm/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/kernels.cc"
#include <hwy/foreach_target.h>  // before highway.h

#include "cpu/gemm/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {
namespace {

struct MultiplyAdd {
  static HWY_INLINE void accumulate(V a, V b, V& sum) { HWY_NAMESPACE::accumulate(a, b, sum); }
};

template <int kRows, int kVectors>
constexpr RegisterTile kTile =
    register_tile<FloatSums<MultiplyAdd>, kRows, kVectors, kCanonicalDepth>({});
template <int kRows, int kVectors>
constexpr RegisterTile kFirstTile = register_tile<
    FloatSums<MultiplyAdd>, kRows, kVectors, kCanonicalDepth, kDeepChunks[0], kDeepChunks[1]>({});

// Sums, one row of B and a broadcast value must fit the 32 or 16 vector registers.
#if HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
constexpr std::array kTiles = {kFirstTile<8, 3>, kTile<12, 2>, kTile<6, 4>};
#else
constexpr std::array kTiles = {kFirstTile<6, 2>, kTile<4, 3>};
#endif

template <int kRows, int kDepth>
HWY_NOINLINE void stream_rows(Tile<const float> a, Tile<const float> b, Tile<float> sums) {
  const Tag<float> d;
  Sums<kRows, kDepth> left;
  HWY_UNROLL(16)
  for (int i = 0; i < kRows * kDepth; ++i) {
    left[i / kDepth][i % kDepth] = all(a.row(i / kDepth)[i % kDepth]);
  }
  const uintptr_t below = kDepth * b.stride * sizeof(float);
  for_each_vector<float>(b.cols, [&](int64_t c, auto io) HWY_ATTR NC_INLINE_LAMBDA {
    std::array<V, kDepth> right;
    HWY_UNROLL(4)
    for (int s = 0; s < kDepth; ++s) {
      prefetch(b.row(s) + c, below);
      right[s] = io.load(b.row(s) + c);
    }
    HWY_UNROLL(4)
    for (int i = 0; i < kRows; ++i) {
      V sum = hn::LoadU(d, sums.row(i) + c);
      HWY_UNROLL(4)
      for (int s = 0; s < kDepth; ++s) sum = hn::MulAdd(left[i][s], right[s], sum);
      hn::StoreU(sum, d, sums.row(i) + c);
    }
  });
}

void stream(Tile<const float> a, Tile<const float> b, Tile<float> sums) {
  constexpr int kRows = kHas32Registers ? 4 : 2;
  for (int64_t k = 0; k < b.rows;) {
    const int64_t depth = k + 4 <= b.rows ? 4 : 1;
    const Tile<const float> right = {b.row(k), depth, b.cols, b.stride};
    for (int64_t i = 0; i < a.rows;) {
      const int64_t rows = depth == 4 && i + kRows <= a.rows ? kRows : 1;
      const auto kernel = rows > 1    ? stream_rows<kRows, 4>
                          : depth > 1 ? stream_rows<1, 4>
                                      : stream_rows<1, 1>;
      kernel({a.row(i) + k, rows, depth, a.stride}, right,
             {sums.row(i), rows, b.cols, sums.stride});
      i += rows;
    }
    k += depth;
  }
}

}  // namespace

const GemmKernels* kernels_of_target() {
  static constexpr GemmKernels kKernels = {kWidth, kTiles, stream, finish};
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
