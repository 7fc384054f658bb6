#include "formats/philox.h"

#include <Random123/philox.h>
#include <gtest/gtest.h>

#include "support/random.h"

namespace narrowcast::testing {
namespace {

philox4x32_ctr_t random123(uint64_t seed, uint64_t stream, uint64_t counter) {
  const auto word = [](uint64_t x, int i) { return static_cast<uint32_t>(x >> 32 * i); };
  return philox4x32_R(7, {{word(counter, 0), word(counter, 1), word(stream, 0), word(stream, 1)}},
                      {{word(seed, 0), word(seed, 1)}});
}

uint64_t any_word(Random& random) {
  return random.one_of<uint64_t>({0, 1, ~uint64_t{0}, 0xffffffff, random.bits(), random.bits()});
}

TEST(Philox, MatchesRandom123) {
  Random random(1);
  for (int trial = 0; trial < 10000; ++trial) {
    const uint64_t seed = any_word(random);
    const uint64_t stream = any_word(random);
    const uint64_t counter = any_word(random);
    const formats::PhiloxWords ours = formats::philox(seed, stream, counter);
    const philox4x32_ctr_t theirs = random123(seed, stream, counter);
    for (int i = 0; i < 4; ++i) {
      ASSERT_EQ(ours.word[i], theirs.v[i]) << seed << " " << stream << " " << counter;
    }
  }
}

TEST(Philox, EightNeighboursShareOneOutputFromItsLowEnd) {
  const nc_cast cast = {.format = nullptr,
                        .rounding = NC_ROUND_STOCHASTIC,
                        .axis = 0,
                        .seed = 5,
                        .stream = 6,
                        .offset = 21};
  const philox4x32_ctr_t words = random123(5, 6, 3);
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(formats::noise_at(cast, 3 + 2 * i), words.v[i] & 0xffff);
    EXPECT_EQ(formats::noise_at(cast, 4 + 2 * i), words.v[i] >> 16);
  }
}

}  // namespace
}  // namespace narrowcast::testing
