// Decodes FP8 and FP4 codes in registers. Compiled once per target, so it has Highway's toggling
// guard.
#if defined(NC_CPU_GEMM_CODE_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NC_CPU_GEMM_CODE_ROW_INL_H
#undef NC_CPU_GEMM_CODE_ROW_INL_H
#else
#define NC_CPU_GEMM_CODE_ROW_INL_H
#endif

#include "cpu/gemm/dot_kernels.h"
#include "cpu/vector-inl.h"

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {

template <CodeKind kKind>
class CodeRow {
 public:
  static constexpr int kBits = kKind == CodeKind::e2m1 ? 4 : 8;

  HWY_INLINE void point_at(const CodeRows& b, int64_t row) {
    bytes_ = b.bytes.row(row);
    scales_ = b.scales.row(row);
    shift_ = b.shift;
  }
  HWY_INLINE const uint8_t* address(uint64_t k) const { return bytes_ + k / (8 / kBits); }

  // Calls `use(offset from k, values)` for each vector of the kCodeRun values from `k` on.
  template <class Use>
  HWY_INLINE void decode_run(uint64_t k, const Use& use) const {
    const std::array scales = {all(scales_[k >> shift_]), all(scales_[(k + kCodeGroup) >> shift_])};
    const auto scale = [&](int64_t offset, Vec<float> elements) HWY_ATTR NC_INLINE_LAMBDA {
      use(offset, hn::Mul(elements, scales[offset / kCodeGroup]));
    };
    if constexpr (kBits == 4) {
      from_nibbles(address(k), scale);
    } else {
      from_bytes(address(k), 0, scale);
      from_bytes(address(k), kCodeGroup, scale);
    }
  }

 private:
  // By way of fp16, sixteen at a time.
  template <class Use>
  static HWY_INLINE void from_bytes(const uint8_t* run, int64_t offset, const Use& use) {
    const hn::FixedTag<int16_t, 16> d;
    const auto codes = hn::PromoteTo(
        d, hn::LoadU(hn::FixedTag<int8_t, 16>(), reinterpret_cast<const int8_t*>(run + offset)));
    constexpr int kShift = kKind == CodeKind::e5m2 ? 8 : 7;
    auto halves = hn::ShiftLeft<kShift>(codes);
    if constexpr (kKind == CodeKind::e4m3fn) {
      // The exponent's top bit holds a copy of the sign. It is cleared, unless one more in the code
      // carries into it: that is NaN's code, and makes fp16's NaN.
      halves = hn::Xor(halves, hn::And(hn::Add(halves, hn::Set(d, 0x80)), hn::Set(d, 0x4000)));
    }
    const auto widen = [](auto bits) HWY_ATTR NC_INLINE_LAMBDA {
      const hn::Rebind<hwy::float16_t, Tag<float>> half_floats;
      return hn::PromoteTo(Tag<float>(), hn::BitCast(half_floats, bits));
    };
#if HWY_TARGET == HWY_AVX2
    const hn::FixedTag<int16_t, 8> eight;
    use(offset, widen(hn::LowerHalf(eight, halves)));
    use(offset + 8, widen(hn::UpperHalf(eight, halves)));
#else
    use(offset, widen(halves));
#endif
  }

#if HWY_TARGET == HWY_AVX2
  // By way of bf16, whose two bytes are looked up apart. The first shuffle puts the codes in the
  // order that the later steps undo.
  template <class Use>
  static HWY_INLINE void from_nibbles(const uint8_t* run, const Use& use) {
    const Tag<uint8_t> d;
    const Tag<uint16_t> halves;
    const Tag<uint32_t> words;
    alignas(32) static constexpr std::array<uint8_t, 32> kOrder = {
        0, 4, 0, 4, 1, 5, 1, 5, 8,  12, 8,  12, 9,  13, 9,  13,
        2, 6, 2, 6, 3, 7, 3, 7, 10, 14, 10, 14, 11, 15, 11, 15};
    alignas(16) static constexpr std::array<uint8_t, 16> kLow = {
        0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0, 0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0};
    alignas(16) static constexpr std::array<uint8_t, 16> kHigh = {
        0,    0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40,
        0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
    const auto pairs = hn::BitCast(
        halves, hn::TableLookupBytes(hn::LoadDup128(d, run), hn::Load(d, kOrder.data())));
    const Vec<uint16_t> nibbles = {
        _mm256_blend_epi16(pairs.raw, hn::ShiftRight<4>(pairs).raw, 0xAA)};
    const auto codes = hn::And(hn::BitCast(d, nibbles), all<uint8_t>(15));
    const auto low = hn::TableLookupBytes(hn::LoadDup128(d, kLow.data()), codes);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(d, kHigh.data()), codes);
    const auto use_both = [&](int64_t offset, Vec<uint8_t> both) HWY_ATTR NC_INLINE_LAMBDA {
      const auto bits = hn::BitCast(words, both);
      use(offset, hn::BitCast(Tag<float>(), hn::ShiftLeft<16>(bits)));
      use(offset + 8, hn::BitCast(Tag<float>(), hn::And(bits, all(0xFFFF0000U))));
    };
    use_both(0, hn::InterleaveLower(d, low, high));
    use_both(16, hn::InterleaveUpper(d, low, high));
  }
#else
  // The lookup reads only the low bits of each lane, which Highway does not promise.
  template <class Use>
  static HWY_INLINE void from_nibbles(const uint8_t* run, const Use& use) {
    const Tag<uint32_t> d;
    alignas(64) static constexpr std::array<uint32_t, 16> kShifts = {0, 4, 8, 12, 16, 20, 24, 28,
                                                                     0, 4, 8, 12, 16, 20, 24, 28};
    alignas(64) static constexpr std::array<float, 16> kElements = {
        0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const auto table = hn::Load(Tag<float>(), kElements.data());
    const auto eight_from = [&](int64_t offset) HWY_ATTR NC_INLINE_LAMBDA {
      uint32_t eight = 0;
      std::memcpy(&eight, run + offset / 2, sizeof eight);
      return all(eight);
    };
    HWY_UNROLL(2)
    for (int64_t offset = 0; offset < kCodeRun; offset += 16) {
      const auto codes =
          hn::Shr(hn::IfThenElse(hn::FirstN(d, 8), eight_from(offset), eight_from(offset + 8)),
                  hn::Load(d, kShifts.data()));
      use(offset, Vec<float>{_mm512_maskz_permutexvar_ps(0xFFFF, codes.raw, table.raw)});
    }
  }
#endif

  const uint8_t* bytes_;
  const float* scales_;
  int shift_;
};

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
