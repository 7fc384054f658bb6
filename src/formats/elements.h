// Element types, and the meaning of their codes.
#pragma once

#include "formats/bits.h"
#include "narrowcast/plugin.h"

namespace narrowcast::formats {

NC_PORTABLE constexpr nc_element float_element(int exponent_bits, int mantissa_bits, int specials) {
  const bool fnuz = specials == NC_SPECIALS_FNUZ;
  return {.kind = NC_FLOAT,
          .bits = 1 + exponent_bits + mantissa_bits,
          .exponent_bits = exponent_bits,
          .mantissa_bits = mantissa_bits,
          .bias = (1 << (exponent_bits - 1)) - (fnuz ? 0 : 1),
          .specials = specials,
          .overflow = specials == NC_SPECIALS_IEEE ? NC_OVERFLOW_INF : NC_OVERFLOW_SATURATE,
          .flags = fnuz ? uint32_t{NC_NO_NEGATIVE_ZERO} : 0};
}

NC_PORTABLE constexpr nc_element integer_element(int bits, int fraction_bits, uint32_t flags = 0) {
  return {.kind = NC_INTEGER,
          .bits = bits,
          .exponent_bits = 0,
          .mantissa_bits = bits - 1,
          .bias = fraction_bits,
          .specials = NC_SPECIALS_NONE,
          .overflow = NC_OVERFLOW_SATURATE,
          .flags = flags | NC_NO_NEGATIVE_ZERO};
}

NC_PORTABLE constexpr nc_element saturating(nc_element element) {
  element.overflow = NC_OVERFLOW_SATURATE;
  return element;
}

// The element type of a wide tensor.
NC_PORTABLE constexpr nc_element element_of(int dtype) {
  switch (dtype) {
    case NC_F64:
      return float_element(11, 52, NC_SPECIALS_IEEE);
    case NC_F16:
      return float_element(5, 10, NC_SPECIALS_IEEE);
    case NC_BF16:
      return float_element(8, 7, NC_SPECIALS_IEEE);
    default:
      return float_element(8, 23, NC_SPECIALS_IEEE);
  }
}

NC_PORTABLE constexpr nc_format unscaled(const nc_element& element) {
  return {.size = sizeof(nc_format), .levels = 0, .element = element, .scales = {}};
}

NC_PORTABLE bool has_flag(const nc_element& e, uint32_t flag) { return (e.flags & flag) != 0; }

NC_PORTABLE bool has_nan_code(const nc_element& e) {
  return e.specials != NC_SPECIALS_NONE && (e.specials != NC_SPECIALS_IEEE || e.mantissa_bits > 0);
}

// The following take float elements. A magnitude code is a code without its sign.
NC_PORTABLE uint64_t magnitude_mask(const nc_element& e) {
  return low_bits(e.exponent_bits + e.mantissa_bits);
}
NC_PORTABLE uint64_t sign_code(const nc_element& e) {
  return has_flag(e, NC_EXPONENT_ONLY) ? 0 : magnitude_mask(e) + 1;
}
NC_PORTABLE uint64_t infinity_code(const nc_element& e) {
  return low_bits(e.exponent_bits) << e.mantissa_bits;
}
NC_PORTABLE uint64_t largest_code(const nc_element& e) {
  if (e.specials == NC_SPECIALS_IEEE) return infinity_code(e) - 1;
  return magnitude_mask(e) - (e.specials == NC_SPECIALS_FN ? 1 : 0);
}
NC_PORTABLE uint64_t nan_code(const nc_element& e) {
  if (!has_nan_code(e)) return 0;
  if (e.specials == NC_SPECIALS_IEEE) return infinity_code(e) | 1ULL << (e.mantissa_bits - 1);
  return e.specials == NC_SPECIALS_FN ? magnitude_mask(e) : sign_code(e);
}
// The exponent of the smallest normal number.
NC_PORTABLE int min_exponent(const nc_element& e) {
  return (has_flag(e, NC_EXPONENT_ONLY) ? 0 : 1) - e.bias;
}

NC_PORTABLE double value_of(const nc_element& e, uint64_t code) {
  if (e.kind == NC_INTEGER) {
    const int spare = 64 - e.bits;
    const int64_t integer = static_cast<int64_t>(code << spare) >> spare;
    return static_cast<double>(integer) * power_of_two(-e.bias);
  }
  const double sign = (code & sign_code(e)) != 0 ? -1 : 1;
  const uint64_t rest = code & magnitude_mask(e);
  if (e.specials == NC_SPECIALS_FNUZ && code == sign_code(e)) return kNan;
  if (e.specials == NC_SPECIALS_IEEE && rest == infinity_code(e)) return sign * kInfinity;
  if (rest > largest_code(e)) return kNan;

  const int field = static_cast<int>(rest >> e.mantissa_bits);
  const double fraction =
      static_cast<double>(rest & low_bits(e.mantissa_bits)) * power_of_two(-e.mantissa_bits);
  if (field > 0 || has_flag(e, NC_EXPONENT_ONLY)) {
    return sign * (1 + fraction) * power_of_two(field - e.bias);
  }
  return sign * (has_flag(e, NC_NO_SUBNORMALS) ? 0 : fraction * power_of_two(min_exponent(e)));
}

// `value` is one that the element holds. A NaN without a code gives 0.
NC_PORTABLE uint64_t code_of(const nc_element& e, double value) {
  if (is_nan(value)) return nan_code(e);
  if (e.kind == NC_INTEGER) {
    const auto integer = static_cast<int64_t>(value * power_of_two(e.bias));
    return static_cast<uint64_t>(integer) & low_bits(e.bits);
  }
  const uint64_t sign = is_negative(value) ? sign_code(e) : 0;
  if (!is_finite(value)) return sign | infinity_code(e);
  const int exponent = larger(exponent_of(value), min_exponent(e));
  const auto significand =
      static_cast<uint64_t>(magnitude(value) / power_of_two(exponent - e.mantissa_bits));
  // The significand's leading one carries into the exponent field.
  return sign | ((static_cast<uint64_t>(exponent + e.bias - 1) << e.mantissa_bits) + significand);
}

// Reads the code at `offset` of a little-endian bit string of codes up to 32 bits wide.
NC_PORTABLE uint32_t load_code(const void* data, int64_t offset, int bits) {
  const auto* bytes = static_cast<const uint8_t*>(data) + ((offset * bits) >> 3);
  const int shift = static_cast<int>((offset * bits) & 7);
  uint64_t window = 0;
  for (int i = 0; i * 8 < shift + bits; ++i) window |= uint64_t{bytes[i]} << (8 * i);
  return static_cast<uint32_t>((window >> shift) & low_bits(bits));
}

// Writes one code and leaves its neighbours alone.
NC_PORTABLE void store_code(void* data, int64_t offset, int bits, uint64_t code) {
  auto* bytes = static_cast<uint8_t*>(data) + ((offset * bits) >> 3);
  const int shift = static_cast<int>((offset * bits) & 7);
  for (int i = 0; i * 8 < shift + bits; ++i) {
    const auto mine = static_cast<uint8_t>((low_bits(bits) << shift) >> (8 * i));
    const auto part = static_cast<uint8_t>((code << shift) >> (8 * i));
    bytes[i] = mine == 0xff ? part : static_cast<uint8_t>((bytes[i] & ~mine) | part);
  }
}

}  // namespace narrowcast::formats
