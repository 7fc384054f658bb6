#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <initializer_list>
#include <random>

namespace narrowcast::testing {

// The same draws on every run and platform. --gtest_random_seed=N explores others.
class Random {
 public:
  explicit Random(uint64_t seed)
      : engine_(seed + (uint64_t{1} << 32) * GTEST_FLAG_GET(random_seed)) {}

  uint64_t bits() { return engine_(); }
  // Both ends are included.
  int between(int low, int high) { return low + static_cast<int>(bits() % (high - low + 1)); }
  bool one_in(int count) { return bits() % count == 0; }
  // From -1 to 1.
  double real() { return static_cast<double>(bits() >> 11) * 0x1p-52 - 1; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace narrowcast::testing
