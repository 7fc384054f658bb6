// The random bits of stochastic rounding. This mapping is promised and never changes.
//
// Philox4x32-7 (Salmon et al., SC11), the fewest rounds that pass BigCrush. An element's position
// is the cast's offset plus its row-major index. Eight neighbours share one output, 16 bits each,
// so a GPU thread or a vector lane uses a whole output on 16 bytes of bf16.
#pragma once

#include "formats/bits.h"
#include "narrowcast/plugin.h"

namespace narrowcast::formats {

inline constexpr int kPhiloxRounds = 7;
inline constexpr uint32_t kPhiloxMultiplier0 = 0xD2511F53;
inline constexpr uint32_t kPhiloxMultiplier1 = 0xCD9E8D57;
inline constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9;
inline constexpr uint32_t kPhiloxKeyStep1 = 0xBB67AE85;

struct PhiloxWords {
  uint32_t word[4];
};

NC_PORTABLE uint32_t low_word(uint64_t x) { return static_cast<uint32_t>(x); }
NC_PORTABLE uint32_t high_word(uint64_t x) { return static_cast<uint32_t>(x >> 32); }

NC_PORTABLE PhiloxWords philox(uint64_t seed, uint64_t stream, uint64_t counter) {
  PhiloxWords s = {{low_word(counter), high_word(counter), low_word(stream), high_word(stream)}};
  uint32_t key0 = low_word(seed);
  uint32_t key1 = high_word(seed);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = uint64_t{kPhiloxMultiplier0} * s.word[0];
    const uint64_t second = uint64_t{kPhiloxMultiplier1} * s.word[2];
    s = {{high_word(second) ^ s.word[1] ^ key0, low_word(second),
          high_word(first) ^ s.word[3] ^ key1, low_word(first)}};
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
  return s;
}

NC_PORTABLE uint16_t noise_at(const nc_cast& cast, uint64_t index) {
  const uint64_t position = cast.offset + index;
  const uint32_t word = philox(cast.seed, cast.stream, position / 8).word[position % 8 / 2];
  return static_cast<uint16_t>(word >> (position % 2 * 16));
}

}  // namespace narrowcast::formats
