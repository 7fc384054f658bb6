// Compiled once per target, so it has Highway's toggling guard.
#if defined(NC_CPU_NN_EXP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NC_CPU_NN_EXP_INL_H
#undef NC_CPU_NN_EXP_INL_H
#else
#define NC_CPU_NN_EXP_INL_H
#endif

#include <numbers>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {

// e^x for the terms of a sum whose largest term is 1. Terms below e^-64 become 0, since products
// of them would be subnormal, and slow. NaN stays NaN. Highway's Exp would hide it as 0, and takes
// twice the instructions for a range that is not needed here.
HWY_INLINE Vec<float> exp_term(Vec<float> x) {
  // Added to a small number, it leaves the nearest whole number n, plus 127, in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Tag<float> d;
  const auto vanishes = hn::Lt(x, all(-64.0F));
  const auto bounded =
      hn::IfThenElse(hn::Gt(x, all(88.0F)), all(88.0F), hn::IfThenZeroElse(vanishes, x));
  const auto marked = hn::MulAdd(bounded, all(std::numbers::log2e_v<float>), all(kRounder));
  const auto n = hn::Sub(marked, all(kRounder));
  // x - n ln 2. The first part of ln 2 is short enough for an exact product.
  const auto rest =
      hn::NegMulAdd(n, all(0x1.7f7d1cp-20F), hn::NegMulAdd(n, all(0x1.62e4p-1F), bounded));
  // Taylor's series, whose next term is below 2^-27.
  auto series = all(1.0F / 5040);
  for (const float factor : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, all(factor));
  }
  const auto power = hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(Tag<uint32_t>(), marked)));
  return hn::IfThenZeroElse(vanishes, hn::Mul(series, power));
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
