#include "cast/oracle.h"

#include <Random123/philox.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace narrowcast::testing {

Oracle::Oracle(Figures given) : figures(std::move(given)) {
  const int per_binade = 1 << figures.mantissa_bits;
  for (int i = 0; i < per_binade && figures.coding != Figures::exponent_only; ++i) {
    magnitudes_.push_back(figures.min_normal * i / per_binade);
  }
  for (int binade = 0;; ++binade) {
    for (int i = 0; i < per_binade; ++i) {
      magnitudes_.push_back(std::ldexp(figures.min_normal * (per_binade + i) / per_binade, binade));
      if (magnitudes_.back() > figures.max) return;
    }
  }
}

// The figures of ml_dtypes, gfloat and the OCP MX specification.
const Oracle& Oracle::of(const std::string& name) {
  static const std::vector<Oracle> all = {
      Oracle({"tf32", 19, 10, 0x1p-126, 0x1.ffcp127, 0x3fe00, true}),
      Oracle({"bf16", 16, 7, 0x1p-126, 0x1.fep127, 0x7fc0, true}),
      Oracle({"fp16", 16, 10, 0x1p-14, 65504, 0x7e00, true}),
      Oracle({"e4m3fn", 8, 3, 0x1p-6, 448, 0x7f}),
      Oracle({"e5m2", 8, 2, 0x1p-14, 57344, 0x7e, true}),
      Oracle({"e4m3fnuz", 8, 3, 0x1p-7, 240, 0x80, false, false}),
      Oracle({"e5m2fnuz", 8, 2, 0x1p-15, 57344, 0x80, false, false}),
      Oracle({"e3m2", 6, 2, 0x1p-2, 28}),
      Oracle({"e2m3", 6, 3, 1, 7.5}),
      Oracle({"e2m1", 4, 1, 1, 6}),
      Oracle({"e8m0", 8, 0, 0x1p-127, 0x1p127, 0xff, false, false, Figures::exponent_only}),
      Oracle({"int8", 8, 6, 1, 127.0 / 64, {}, false, false, Figures::twos_complement}),
  };
  for (const Oracle& oracle : all) {
    if (oracle.figures.name == name) return oracle;
  }
  throw std::out_of_range(name);
}

double Oracle::round(double x, Rounding rounding, uint16_t noise, bool saturate) const {
  if (std::isnan(x)) return NAN;
  if (figures.coding == Figures::exponent_only) {
    if (x < 0) return NAN;
    x = std::max(x, figures.min_normal);
  }
  const bool overflows = figures.has_inf && !saturate;
  if (std::isinf(x)) return overflows ? x : std::copysign(figures.max, x);

  const bool negative = std::signbit(x);
  const double size = std::fabs(x);
  const auto above = std::upper_bound(magnitudes_.begin(), magnitudes_.end(), size);
  double chosen = above[-1];
  if (above != magnitudes_.end() && chosen != size) {
    const double low = above[-1];
    const double high = *above;
    const double middle = (low + high) / 2;
    // Without mantissa bits every significand is 1, which is odd.
    const bool low_is_odd =
        figures.mantissa_bits == 0 ? low != 0 : (above - magnitudes_.begin()) % 2 == 0;
    const auto nearest = [&](bool tie_goes_high) {
      return size > middle || (size == middle && tie_goes_high);
    };
    const bool goes_high = rounding == Rounding::nearest        ? nearest(low_is_odd)
                           : rounding == Rounding::nearest_away ? nearest(true)
                           : rounding == Rounding::nearest_up   ? nearest(!negative)
                           : rounding == Rounding::up           ? !negative
                           : rounding == Rounding::down         ? negative
                           : rounding == Rounding::odd          ? !low_is_odd
                           : rounding == Rounding::stochastic
                               ? size > low + (high - low) * (2 * noise + 1) / 131072
                               : false;
    chosen = goes_high ? high : low;
  }
  if (chosen > figures.max) {
    const bool stops = rounding == Rounding::toward_zero || rounding == Rounding::odd ||
                       rounding == (negative ? Rounding::up : Rounding::down);
    chosen = overflows && !stops ? HUGE_VAL : figures.max;
  }
  return negative && (chosen != 0 || figures.has_negative_zero) ? -chosen : chosen;
}

uint32_t Oracle::code(double value) const {
  if (std::isnan(value)) return figures.nan_code.value();
  const auto index = static_cast<uint32_t>(
      std::lower_bound(magnitudes_.begin(), magnitudes_.end() - 1, std::fabs(value)) -
      magnitudes_.begin());
  if (!std::signbit(value)) return index;
  return figures.coding == Figures::twos_complement ? (1U << figures.bits) - index
                                                    : index | 1U << (figures.bits - 1);
}

double Oracle::value(uint32_t code) const {
  if (code == figures.nan_code) return NAN;
  if (figures.coding == Figures::exponent_only) return magnitudes_[code];
  const uint32_t sign = 1U << (figures.bits - 1);
  if (figures.coding == Figures::twos_complement) {
    return code < sign ? magnitudes_[code] : -magnitudes_[2 * sign - code];
  }
  const uint32_t index = code % sign;
  const size_t finite = magnitudes_.size() - 1;
  if (index >= finite + (figures.has_inf ? 1 : 0)) return NAN;
  return (code < sign ? 1 : -1) * (index < finite ? magnitudes_[index] : HUGE_VAL);
}

template <class T>
std::vector<T> Oracle::boundaries(size_t stride) const {
  std::vector<T> points;
  const auto add = [&](double exact) {
    const auto point = static_cast<T>(std::min<double>(exact, std::numeric_limits<T>::max()));
    for (const T near : {std::nextafter(point, T{0}), point, std::nextafter(point, T{HUGE_VALF})}) {
      points.insert(points.end(), {near, -near});
    }
  };
  const size_t last = magnitudes_.size() - 1;
  for (size_t i = 0; i < last; ++i) {
    if (i % stride != 0 && i + 1 != last) continue;
    add(magnitudes_[i]);
    add((magnitudes_[i] + magnitudes_[i + 1]) / 2);
  }
  add(magnitudes_[last]);
  return points;
}

template std::vector<float> Oracle::boundaries(size_t) const;
template std::vector<double> Oracle::boundaries(size_t) const;

std::vector<uint16_t> oracle_noise(const RandomBits& random, size_t count) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  std::vector<uint16_t> noise(count);
  philox4x32_ctr_t words{};
  for (size_t i = 0; i < count; ++i) {
    const uint64_t position = random.offset + i;
    if (i == 0 || position % 8 == 0) {
      const uint64_t group = position / 8;
      words = philox4x32_R(7, {{low(group), high(group), low(random.stream), high(random.stream)}},
                           {{low(random.seed), high(random.seed)}});
    }
    const uint32_t word = words.v[position % 8 / 2];
    noise[i] = static_cast<uint16_t>(position % 2 == 0 ? word : word >> 16);
  }
  return noise;
}

}  // namespace narrowcast::testing
