#include <cmath>
#include <numeric>

#include "cast/engines.h"
#include "cast/oracle.h"
#include "support/random.h"

namespace narrowcast::testing {
namespace {

using Floats = std::vector<float>;

CastOptions stochastic(const RandomBits& random, int axis = -1) {
  return {Rounding::stochastic, axis, random};
}

Floats random_values(size_t count) {
  Random random(count);
  Floats x(count);
  for (float& value : x) value = static_cast<float>(random.real() * 5);
  return x;
}

// An element whose fraction equals its bits / 2^16 stays, and one a unit higher goes up, so the two
// together pin all 16 bits of every element.
TEST(Stochastic, DrawsThePromisedBitsOfPhilox) {
  for (const RandomBits& random : std::vector<RandomBits>{{0, 0, 0},
                                                          {7, 1, 3},
                                                          {~0ULL, ~0ULL - 1, (8ULL << 32) - 1003},
                                                          {1ULL << 32, 1ULL << 63, ~0ULL - 500}}) {
    const auto noise = oracle_noise(random, 3 * 1667);
    for (const float above : {0.0F, 1.0F}) {
      Floats x(noise.size());
      for (size_t i = 0; i < x.size(); ++i) x[i] = (noise[i] + above) / 65536;
      for_each_engine([&](const Engine& engine) {
        const auto y =
            engine.quantized(view_of(x, {3, 1667}), "fixed(wl=8,fl=0)", stochastic(random));
        EXPECT_TRUE(same_bits(y, Floats(x.size(), above), x));
      });
    }
  }
}

TEST(Stochastic, IsUnbiased) {
  struct Example {
    const char* format;
    float anchor;  // the first of every 16 elements, which fixes the scale
    float value;
    double step;
  };
  constexpr int kCount = 1 << 18;
  for (const Example& example : std::vector<Example>{{"e4m3fn", 0, 1.03F, 0.125},
                                                     {"e4m3fn", 0, -0.0003F, 0x1p-9},
                                                     {"bf16", 0, 1.0001F, 0x1p-7},
                                                     {"e2m1", 0, -4.7F, 2},
                                                     {"fixed(wl=8,fl=4)", 0, -0.3F, 0.0625},
                                                     {"mxfp4", 48, 3, 4},
                                                     {"mxint8", 1, 0.3F, 0x1p-6},
                                                     {"nvfp4", 6, 2.2F, 1},
                                                     {"fp8", 448, 300, 32}}) {
    Floats x(kCount, example.value);
    for (int i = 0; i < kCount; i += 16) x[i] = example.anchor;
    for_each_vector_target([&] {
      const Floats y = kKernels.quantized(view_of(x), example.format, stochastic({5}));
      double error = 0;
      int strays = 0;
      for (int i = 0; i < kCount; ++i) {
        error += double{y[i]} - x[i];
        strays += std::fabs(y[i] - x[i]) < example.step ? 0 : 1;
      }
      const double draws = kCount * 15.0 / 16;
      const double p = std::fmod(std::fabs(example.value) / example.step, 1);
      EXPECT_LT(std::fabs(error), 4 * example.step * std::sqrt(draws * p * (1 - p)))
          << example.format;
      EXPECT_EQ(strays, 0) << example.format;
    });
  }
}

TEST(Stochastic, LeavesRepresentableValuesAlone) {
  // Enough elements to meet the lowest and the highest draw.
  const Floats wide = random_values(1 << 18);
  const auto noise = oracle_noise({9}, wide.size());
  ASSERT_GT(std::count(noise.begin(), noise.end(), 0), 0);
  ASSERT_GT(std::count(noise.begin(), noise.end(), 0xffff), 0);
  for (const char* format : {"fp32", "tf32", "bf16", "fp16", "e4m3fn", "e5m2fnuz", "e2m1", "mxfp8",
                             "mxfp4", "mxint8", "fixed(wl=24,fl=20)", "bfp(wl=8,block=16)"}) {
    const Floats x = kKernels.quantized(view_of(wide), format);
    for_each_vector_target([&] {
      EXPECT_TRUE(same_bits(kKernels.quantized(view_of(x), format, stochastic({9})), x)) << format;
    });
  }
}

TEST(Stochastic, GivesTheSameBitsAtAnyThreadCountAndLayout) {
  constexpr int64_t kRows = 403;
  constexpr int64_t kCols = 517;
  const Floats x = random_values(kRows * kCols);
  Floats by_columns(x.size());
  for (int64_t i = 0; i < kRows * kCols; ++i) by_columns[i % kCols * kRows + i / kCols] = x[i];
  const Tensor matrix = view_of(x, {kRows, kCols});
  for (const char* format : {"e4m3fn", "mxfp4", "nvfp4"}) {
    for (const int axis : {0, 1}) {
      const CastOptions options = stochastic({1, 2, 3}, axis);
      const Floats wanted = kReference.quantized(matrix, format, options);
      for (const int threads : {1, 2, 3, 7}) {
        const ScopedThreads scope(threads);
        for (const Tensor& view : {matrix, view_of(by_columns, {kCols, kRows}).transposed()}) {
          EXPECT_TRUE(same_bits(kKernels.quantized(view, format, options), wanted))
              << format << " along axis " << axis << " on " << threads << " threads";
        }
      }
    }
  }
}

TEST(Stochastic, AnOffsetContinuesTheStream) {
  const Floats x = random_values(1000);
  const Floats whole = kKernels.quantized(view_of(x), "e2m1", stochastic({4, 2, 0}));
  const Floats tail =
      kKernels.quantized(view_of(x).slice(0, 333, 1000), "e2m1", stochastic({4, 2, 333}));
  EXPECT_TRUE(same_bits(tail, {whole.begin() + 333, whole.end()}));
}

TEST(Stochastic, SeedsAndStreamsAreIndependent) {
  const Floats halves(1 << 16, 0.5);
  const auto coins = [&](const RandomBits& random) {
    return kKernels.quantized(view_of(halves), "fixed(wl=8,fl=0)", stochastic(random));
  };
  const Floats base = coins({});
  for (const RandomBits& other :
       std::vector<RandomBits>{{1, 0}, {0, 1}, {1ULL << 32, 0}, {0, 1ULL << 63}, {0, 0, 1}}) {
    const Floats y = coins(other);
    const double both = std::inner_product(base.begin(), base.end(), y.begin(), 0.0);
    EXPECT_NEAR(both / 65536, 0.25, 4 * std::sqrt(0.25 * 0.75 / 65536));
  }
}

}  // namespace
}  // namespace narrowcast::testing
