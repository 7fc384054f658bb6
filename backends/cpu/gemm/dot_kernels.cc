#include "cpu/gemm/dot_kernels.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/dot_kernels.cc"
#include <hwy/foreach_target.h>  // before highway.h

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {
namespace {

using V = Vec<float>;
constexpr int64_t kWidth = kLanes<float>;

constexpr int kMostRows = kHas32Registers ? 8 : 4;

// A row of B. It asks for the same place `below` rows further on, where the next tile will read.
struct ValueRow {
  using Rows = Tile<const float>;

  HWY_INLINE void point_at(const Rows& b, int64_t row, int64_t below) {
    data = b.row(row);
    ahead = below * b.stride * sizeof(float);
  }
  template <class Io>
  HWY_INLINE V load(int64_t k, Io io) const {
    prefetch(data + k, ahead);
    return io.load(data + k);
  }

  const float* data;
  uintptr_t ahead;
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
template <CodeKind kKind>
struct CodeRow {
  using Rows = CodeRows;

  HWY_INLINE void point_at(const Rows& b, int64_t row, int64_t below) {
    bytes = b.bytes.row(row);
    scales = b.scales.row(row);
    ahead = below * b.bytes.stride;
    shift = b.shift;
  }
  template <class Io>
  HWY_INLINE V load(int64_t k, Io /*whole*/) const {
    const uint8_t* at = bytes + (kKind == CodeKind::e2m1 ? k >> 1 : k);
    prefetch(at, ahead);
    return hn::Mul(kKind == CodeKind::e2m1 ? from_nibbles(at) : from_bytes(at),
                   all(scales[k >> shift]));
  }

  static HWY_INLINE V from_bytes(const uint8_t* at) {
    const hn::Rebind<int16_t, Tag<float>> d;
    const auto codes = hn::PromoteTo(
        d, hn::LoadU(hn::Rebind<int8_t, Tag<float>>(), reinterpret_cast<const int8_t*>(at)));
    auto half = hn::ShiftLeft < kKind == CodeKind::e5m2 ? 8 : 7 > (codes);
    if constexpr (kKind == CodeKind::e4m3fn) {
      // The exponent's top bit holds a copy of the sign. It is cleared, unless one more in the code
      // carries into it: that is NaN's code, and makes fp16's NaN.
      half = hn::Xor(half, hn::And(hn::Add(half, hn::Set(d, 0x80)), hn::Set(d, 0x4000)));
    }
    return hn::PromoteTo(Tag<float>(), hn::BitCast(hn::Rebind<hwy::float16_t, Tag<float>>(), half));
  }

  // The lookups read only the low bits of each lane, which Highway does not promise.
  static HWY_INLINE V from_nibbles(const uint8_t* at) {
    const Tag<uint32_t> d;
    const auto word = [&](int i) HWY_ATTR NC_INLINE_LAMBDA {
      uint32_t eight = 0;
      std::memcpy(&eight, at + 4 * i, 4);
      return all(eight);
    };
    alignas(64) static constexpr std::array<uint32_t, 16> kShifts = {0, 4, 8, 12, 16, 20, 24, 28,
                                                                     0, 4, 8, 12, 16, 20, 24, 28};
    alignas(64) static constexpr std::array<float, 16> kValues = {
        0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const V table = hn::Load(Tag<float>(), kValues.data());
#if HWY_TARGET == HWY_AVX2
    const auto codes = hn::Shr(word(0), hn::Load(d, kShifts.data()));
    return hn::CopySignToAbs(V{_mm256_permutevar8x32_ps(table.raw, codes.raw)},
                             hn::BitCast(Tag<float>(), hn::ShiftLeft<28>(codes)));
#else
    const auto codes =
        hn::Shr(hn::IfThenElse(hn::FirstN(d, 8), word(0), word(1)), hn::Load(d, kShifts.data()));
    return V{_mm512_maskz_permutexvar_ps(0xFFFF, codes.raw, table.raw)};
#endif
  }

  const uint8_t* bytes;
  const float* scales;
  uintptr_t ahead;
  int shift;
};
#endif

// Rows beyond the end of A or B repeat the last, and their sums are dropped.
template <class Row, int kRows, int kCols>
HWY_NOINLINE void dot_tile(Tile<const float> a, const typename Row::Rows& b, int64_t first,
                           Tile<float> out) {
  constexpr int kSums = (kRows * kCols + 3) / 4 * 4;
  std::array<V, kSums> sums;
  HWY_UNROLL(32)
  for (int i = 0; i < kSums; ++i) sums[i] = all(0.0F);
  std::array<const float*, kRows> left;
  HWY_UNROLL(8)
  for (int i = 0; i < kRows; ++i) left[i] = a.row(std::min<int64_t>(i, a.rows - 1));
  std::array<Row, kCols> right;
  HWY_UNROLL(4)
  for (int j = 0; j < kCols; ++j) right[j].point_at(b, std::min(first + j, out.cols - 1), kCols);

  for_each_vector<float>(a.cols, [&](int64_t k, auto io) HWY_ATTR NC_INLINE_LAMBDA {
    std::array<V, kCols> values;
    HWY_UNROLL(4)
    for (int j = 0; j < kCols; ++j) values[j] = right[j].load(k, io);
    HWY_UNROLL(8)
    for (int i = 0; i < kRows; ++i) {
      const V x = io.load(left[i] + k);
      HWY_UNROLL(4)
      for (int j = 0; j < kCols; ++j) accumulate(x, values[j], sums[i * kCols + j]);
    }
  });

  std::array<float, kSums> totals;
  HWY_UNROLL(8)
  for (int i = 0; i < kSums; i += 4) {
    reduce_four(&sums[i], &totals[i],
                [](auto x, auto y) HWY_ATTR NC_INLINE_LAMBDA { return hn::Add(x, y); });
  }
  for (int64_t i = 0; i < std::min<int64_t>(kRows, a.rows); ++i) {
    for (int j = 0; j < kCols; ++j) {
      if (first + j < out.cols) out.row(i)[first + j] += totals[i * kCols + j];
    }
  }
}

template <class Row>
void dot(Tile<const float> a, const typename Row::Rows& b, Tile<float> sums) {
  const int64_t step = a.rows <= 2 ? 4 : 3;
  for (int64_t j = 0; j < sums.cols; j += step) {
    for (int64_t i = 0; i < a.rows; i += kMostRows) {
      const Tile<const float> left = {a.row(i), a.rows - i, a.cols, a.stride};
      const Tile<float> out = {sums.row(i), left.rows, sums.cols, sums.stride};
      if (step == 4) {
        a.rows == 1 ? dot_tile<Row, 1, 4>(left, b, j, out) : dot_tile<Row, 2, 4>(left, b, j, out);
      } else if (left.rows <= kMostRows / 2) {
        dot_tile<Row, kMostRows / 2, 3>(left, b, j, out);
      } else if (left.rows <= kMostRows * 3 / 4) {
        dot_tile<Row, kMostRows * 3 / 4, 3>(left, b, j, out);
      } else {
        dot_tile<Row, kMostRows, 3>(left, b, j, out);
      }
    }
  }
}

void dot_values(Tile<const float> a, Tile<const float> b, Tile<float> sums) {
  dot<ValueRow>(a, b, sums);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
void dot_codes(Tile<const float> a, const CodeRows& b, Tile<float> sums) {
  if (b.kind == CodeKind::e4m3fn) dot<CodeRow<CodeKind::e4m3fn>>(a, b, sums);
  if (b.kind == CodeKind::e5m2) dot<CodeRow<CodeKind::e5m2>>(a, b, sums);
  if (b.kind == CodeKind::e2m1) dot<CodeRow<CodeKind::e2m1>>(a, b, sums);
}
constexpr DotKernels kKernels = {dot_values, dot_codes};
#else
constexpr DotKernels kKernels = {dot_values, nullptr};
#endif

}  // namespace

const DotKernels* dots_of_target() { return &kKernels; }

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace narrowcast::cpu {

HWY_EXPORT(dots_of_target);

const DotKernels& dot_kernels() { return *HWY_DYNAMIC_DISPATCH(dots_of_target)(); }

}  // namespace narrowcast::cpu
#endif
