// Tells one run's data or weights from another's. Checkpoints store the result, so it never
// changes.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace narrowcast::train {

inline uint64_t hash_bytes(uint64_t hash, const char* bytes, int64_t count) {
  const auto mix = [&](uint64_t word) { hash = std::rotl((hash ^ word) * 0x9E3779B97F4A7C15, 29); };
  int64_t done = 0;
  for (uint64_t word = 0; done + 8 <= count; done += 8) {
    std::memcpy(&word, bytes + done, sizeof word);
    mix(word);
  }
  for (; done < count; ++done) mix(static_cast<uint8_t>(bytes[done]));
  return hash;
}

}  // namespace narrowcast::train
