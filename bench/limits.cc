// The machine's two limits, as plain C functions for operations.py to time.
#include <omp.h>

#include <cstdint>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "limits.cc"
#include <hwy/foreach_target.h>  // before highway.h

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {

// Returns the operations done.
double multiply_in_registers(int64_t steps, float* sink) {
  constexpr int kChains = 12;  // more than the pipes times the latency
  std::array<Vec<float>, kChains> sums;
  for (int i = 0; i < kChains; ++i) sums[i] = all(*sink + static_cast<float>(i));
  const Vec<float> factor = hn::Iota(Tag<float>(), *sink);
  for (int64_t step = 0; step < steps; ++step) {
    HWY_UNROLL(12)
    for (int i = 0; i < kChains; ++i) accumulate(factor, factor, sums[i]);
  }
  for (const Vec<float>& sum : sums) *sink += sum_of(sum);
  return 2.0 * kChains * kLanes<float> * static_cast<double>(steps);
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace narrowcast::cpu {

HWY_EXPORT(multiply_in_registers);

extern "C" [[gnu::visibility("default")]] double threaded_fma(int64_t steps) {
  double operations = 0;
#pragma omp parallel reduction(+ : operations)
  {
    float sink = 0.1F;
    operations += HWY_DYNAMIC_DISPATCH(multiply_in_registers)(steps, &sink);
  }
  return operations;
}

extern "C" [[gnu::visibility("default")]] void threaded_copy(char* to, const char* from,
                                                             int64_t bytes) {
#pragma omp parallel
  {
    const int64_t begin = bytes * omp_get_thread_num() / omp_get_num_threads();
    const int64_t end = bytes * (omp_get_thread_num() + 1) / omp_get_num_threads();
    std::memcpy(to + begin, from + begin, end - begin);
  }
}

}  // namespace narrowcast::cpu
#endif
