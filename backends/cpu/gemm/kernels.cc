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
constexpr RegisterTile kFirstTile =
    register_tile<FloatSums<MultiplyAdd>, kRows, kVectors, kCanonicalDepth, kDeepestChunk>({});

// Sums, one row of B and a broadcast value must fit the 32 or 16 vector registers.
#if HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
constexpr std::array kTiles = {kFirstTile<8, 3>, kTile<12, 2>, kTile<6, 4>};
#else
constexpr std::array kTiles = {kFirstTile<6, 2>, kTile<4, 3>};
#endif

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
  static constexpr GemmKernels kKernels = {kTiles, stream, finish};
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
