// bf16 and fp16 as bits, since every vendor spells its own types differently.
#pragma once

#include "gpu/kernel.h"

namespace narrowcast::gpu {

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kExponentBits = 0x7f800000;

NC_DEVICE uint32_t magnitude_bits(float x) { return bit_cast<uint32_t>(x) & ~kSignBit; }

NC_DEVICE float from_half(int dtype, uint32_t half) {
  if (dtype == NC_BF16) return bit_cast<float>(half << 16);
  const auto size = bit_cast<uint32_t>(bit_cast<float>((half & 0x7fff) << 13) * 0x1p112F);
  const uint32_t special = (half & 0x7c00) == 0x7c00 ? kExponentBits : 0;
  return bit_cast<float>((half & 0x8000) << 16 | special | size);
}

// To nearest even, overflowing to Inf.
NC_DEVICE uint32_t to_half(int dtype, float x) {
  const auto bits = bit_cast<uint32_t>(x);
  const uint32_t size = bits & ~kSignBit;
  if (dtype == NC_BF16) {
    return size > kExponentBits ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  if (size > kExponentBits) return 0x7e00;
  const uint32_t sign = bits >> 16 & 0x8000;
  if (fabsf(x) >= 0x1p16F) return sign | 0x7c00;
  // The steps of fp32 just above one half are those of fp16's subnormals.
  if (fabsf(x) < 0x1p-14F) return sign | (bit_cast<uint32_t>(fabsf(x) + 0.5F) & 0x7ff);
  return sign | (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

// The first `count` of eight halves that lie `step` apart; the rest are zero.
NC_DEVICE FourWords load_halves(const uint16_t* from, int64_t step, int64_t count) {
  if (count >= 8 && step == 1 && FourWords::fits(from)) return FourWords::load(from);
  FourWords pairs = {};
  NC_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (i < count) pairs.item[i / 2] |= uint32_t{from[i * step]} << (i % 2 * 16);
  }
  return pairs;
}

NC_DEVICE void store_halves(const FourWords& pairs, uint16_t* to, int64_t step, int count) {
  if (count == 8 && step == 1 && FourWords::fits(to)) return pairs.store(to);
  NC_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (i < count) to[i * step] = static_cast<uint16_t>(pairs.item[i / 2] >> (i % 2 * 16));
  }
}

}  // namespace narrowcast::gpu
