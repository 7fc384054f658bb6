// formats::round_to in fp32, for the values that it can round exactly: zero, and magnitudes from
// 2^-60 to 2^60. Whatever else turns up is left to the scalar code that the CPU is tested against.
#pragma once

#include "formats/philox.h"
#include "formats/rounding.h"
#include "gpu/cast_tile.h"

namespace narrowcast::gpu {

// Sixteen random bits for each element of a run.
struct Noise {
  uint64_t low = 0;
  uint64_t high = 0;

  NC_DEVICE uint16_t at(int i) const {
    return static_cast<uint16_t>((i < 4 ? low : high) >> (i % 4 * 16));
  }
};

NC_DEVICE Noise noise_from(const nc_cast& cast, uint64_t position) {
  const formats::PhiloxWords words = formats::philox(cast.seed, cast.stream, position / kRun);
  return {words.word[0] | uint64_t{words.word[1]} << 32,
          words.word[2] | uint64_t{words.word[3]} << 32};
}

NC_DEVICE Noise noise_of_run(const nc_cast& cast, uint64_t index, int64_t index_step) {
  uint64_t position = cast.offset + index;
  Noise source = noise_from(cast, position);
  if (index_step == 1 && position % kRun == 0) return source;
  Noise noise;
  NC_ROLLED
  for (int i = 0; i < kRun; ++i) {
    noise = {noise.low >> 16 | noise.high << 48,
             noise.high >> 16 | uint64_t{source.at(static_cast<int>(position % kRun))} << 48};
    const uint64_t next = position + index_step;
    if (i + 1 < kRun && next / kRun != position / kRun) source = noise_from(cast, next);
    position = next;
  }
  return noise;
}

class FloatGrid {
 public:
  explicit FloatGrid(const formats::Grid& grid)
      : element_(grid.element),
        mantissa_bits_(grid.mantissa_bits),
        zero_(formats::has_flag(element_, NC_NO_NEGATIVE_ZERO) ? 0.0F : -0.0F) {
    const bool has_only_normals = grid.min_normal <= kLeast;
    const double smallest = has_only_normals ? 1 : grid.smallest;
    // An end that no result can reach need not be a float.
    const auto end = [](double limit) { return smaller(limit, 4.0 * kMost); };
    is_usable = !formats::has_flag(element_, NC_EXPONENT_ONLY) && smallest >= kLeast &&
                smallest <= kMost && grid.highest >= kLeast && -grid.lowest >= kLeast &&
                static_cast<float>(end(grid.highest)) == end(grid.highest) &&
                static_cast<float>(end(-grid.lowest)) == end(-grid.lowest);
    if (!is_usable) return;
    min_normal_ = static_cast<float>(larger<double>(end(grid.min_normal), kLeast));
    smallest_ = static_cast<float>(smallest);
    highest_ = static_cast<float>(end(grid.highest));
    lowest_ = -static_cast<float>(end(-grid.lowest));
  }

  // Rounds each value times its multiplier. Returns false if the scalar code must do it.
  NC_DEVICE bool round(Eight& values, const Eight& multipliers, int rounding,
                       const Noise& noise) const {
    bool is_exact = true;
    Eight step;
    Eight steps;
    NC_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float size = fabsf(values[i] * multipliers[i]);
      is_exact &= size <= kMost && (size >= kLeast || values[i] == 0);
      const uint32_t binade = bit_cast<uint32_t>(size) & kExponentBits;
      step[i] = size < min_normal_ ? smallest_ : bit_cast<float>(binade - (mantissa_bits_ << 23));
      steps[i] = size * inverse_of_power(step[i]);
    }
    if (!is_exact) return false;
    make_whole(steps, values, rounding, noise);
    NC_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float rounded = copysignf(steps[i] * step[i], values[i]);
      values[i] = fmaxf(fminf(rounded, highest_), lowest_) + zero_;
      is_exact &= values[i] == rounded;
    }
    return is_exact || element_.overflow == NC_OVERFLOW_SATURATE;
  }

  // formats::code_of, for a result of `round` and codes of up to 16 bits.
  NC_DEVICE uint32_t code_of(float value) const {
    const float steps = smaller(fabsf(value), min_normal_) * inverse_of_power(smallest_);
    const bool is_negative = (bit_cast<uint32_t>(value) & kSignBit) != 0;
    if (element_.kind == NC_INTEGER) {
      const auto size = static_cast<uint32_t>(steps);
      return (is_negative ? 0 - size : size) & ((1U << element_.bits) - 1);
    }
    const uint32_t size = fabsf(value) < min_normal_
                              ? static_cast<uint32_t>(steps)
                              : (magnitude_bits(value) >> (23 - mantissa_bits_)) -
                                    (static_cast<uint32_t>(127 - element_.bias) << mantissa_bits_);
    return (is_negative ? 1U << (element_.bits - 1) : 0) | size;
  }

  bool is_usable;

 private:
  static constexpr float kLeast = 0x1p-60F;
  static constexpr float kMost = 0x1p60F;

  static NC_DEVICE float inverse_of_power(float power) {
    return bit_cast<float>((254U << 23) - bit_cast<uint32_t>(power));
  }

  static NC_DEVICE void make_whole(Eight& steps, const Eight& values, int rounding,
                                   const Noise& noise) {
    if (rounding == NC_ROUND_NEAREST) {
      NC_UNROLL
      for (float& count : steps) count = rintf(count);
    } else if (rounding == NC_ROUND_STOCHASTIC) {
      NC_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const float whole = floorf(steps[i]);
        const float threshold = (static_cast<float>(noise.at(i)) + 0.5F) * 0x1p-16F;
        steps[i] = whole + (steps[i] - whole > threshold ? 1.0F : 0.0F);
      }
    } else {
      NC_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const float whole = floorf(steps[i]);
        const bool away = formats::rounds_away(rounding, whole, steps[i] - whole, values[i] < 0, 0);
        steps[i] = whole + (away ? 1.0F : 0.0F);
      }
    }
  }

  nc_element element_;
  uint32_t mantissa_bits_;
  float zero_;  // adding it gives a zero the format's sign
  float min_normal_ = 1;
  float smallest_ = 1;
  float highest_ = 0;
  float lowest_ = 0;
};

}  // namespace narrowcast::gpu
