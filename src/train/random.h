// A run's random numbers. All come from its seed, so they are the same on every device and host.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <span>

#include "formats/philox.h"

namespace narrowcast::train {

// Stochastic rounding has the streams below 2^60, and each other use a range of its own above.
enum class Use : uint64_t { weights = 1, batches = 2, text = 3 };

class Random {
 public:
  Random(uint64_t seed, Use use, uint64_t index = 0)
      : seed_(seed), stream_(static_cast<uint64_t>(use) << 60 | index) {}

  // From 0 to count - 1. The bias is below count / 2^64.
  uint64_t below(uint64_t count) {
    const formats::PhiloxWords bits = next();
    return (uint64_t{bits.word[1]} << 32 | bits.word[0]) % count;
  }

  // Passes over `draws` calls of `below`, or four times as many normal values.
  void skip(uint64_t draws) { counter_ += draws; }

  // By the Box-Muller transform.
  void fill_normal(std::span<float> values, double deviation) {
    formats::PhiloxWords bits{};
    for (size_t i = 0; i < values.size(); i += 2) {
      if (i % 4 == 0) bits = next();
      const double radius = deviation * std::sqrt(-2 * std::log(unit(bits.word[i % 4])));
      const double angle = 2 * std::numbers::pi * unit(bits.word[i % 4 + 1]);
      values[i] = static_cast<float>(radius * std::cos(angle));
      if (i + 1 < values.size()) values[i + 1] = static_cast<float>(radius * std::sin(angle));
    }
  }

 private:
  static double unit(uint32_t word) { return (word + 0.5) * 0x1p-32; }
  formats::PhiloxWords next() { return formats::philox(seed_, stream_, counter_++); }

  uint64_t seed_;
  uint64_t stream_;
  uint64_t counter_ = 0;
};

}  // namespace narrowcast::train
