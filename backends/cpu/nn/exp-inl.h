// Compiled once per target, so it has Highway's toggling guard.
#if defined(NC_CPU_NN_EXP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NC_CPU_NN_EXP_INL_H
#undef NC_CPU_NN_EXP_INL_H
#else
#define NC_CPU_NN_EXP_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {

// e^x for the terms of a sum whose largest term is 1. Terms below e^-64 become 0, since products
// of them would be subnormal, and slow. NaN stays NaN, where Highway's Exp would hide it as 0.
HWY_INLINE Vec<float> exp_term(Vec<float> x) {
  const Tag<float> d;
  const auto matters = hn::Gt(x, all(-64.0F));
  const auto power = hn::Exp(d, hn::Min(hn::IfThenElseZero(matters, x), all(100.0F)));
  return hn::IfThenElse(matters, power, hn::IfThenElseZero(hn::IsNaN(x), x));
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
