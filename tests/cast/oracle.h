// Rounding by search in a table of values. It shares no code with the library.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "narrowcast/ops.h"

namespace narrowcast::testing {

inline const std::vector<Rounding> kRoundings = {
    Rounding::nearest, Rounding::nearest_away, Rounding::nearest_up, Rounding::toward_zero,
    Rounding::up,      Rounding::down,         Rounding::odd,        Rounding::stochastic};

// An element type, as its publishers describe it.
struct Figures {
  std::string name;
  int bits;
  int mantissa_bits;
  double min_normal;
  double max;
  std::optional<uint32_t> nan_code = {};
  bool has_inf = false;
  bool has_negative_zero = true;
  enum { sign_and_magnitude, twos_complement, exponent_only } coding = sign_and_magnitude;
};

class Oracle {
 public:
  explicit Oracle(Figures given);
  // A named float type, or "int8", the element of MXINT8.
  static const Oracle& of(const std::string& name);

  double round(double x, Rounding rounding, uint16_t noise = 0, bool saturate = false) const;
  uint32_t code(double value) const;
  double value(uint32_t code) const;
  // Every `stride`th value and the midpoint above it, with their neighbours in T, in both signs.
  template <class T>
  std::vector<T> boundaries(size_t stride = 1) const;

  const Figures figures;

 private:
  // Indexed by code, and ending with the value that would follow the largest.
  std::vector<double> magnitudes_;
};

// The 16 bits that each of `count` elements draws, by way of Random123.
std::vector<uint16_t> oracle_noise(const RandomBits& random, size_t count);

}  // namespace narrowcast::testing
