// Unscaled formats against the oracle: every code, and every boundary in every rounding.
#include <cmath>
#include <limits>
#include <numeric>

#include "cast/engines.h"
#include "cast/oracle.h"

namespace narrowcast::testing {
namespace {

constexpr RandomBits kRandom = {0x0123456789abcdef, 0xfedcba9876543210, 5};

template <class T, class Input>
std::vector<T> rounded(const Oracle& oracle, const std::vector<Input>& x, Rounding rounding) {
  const auto noise = oracle_noise(kRandom, rounding == Rounding::stochastic ? x.size() : 0);
  std::vector<T> y(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    y[i] = static_cast<T>(oracle.round(x[i], rounding, noise.empty() ? 0 : noise[i]));
  }
  return y;
}

template <class T>
void check_boundaries(const Oracle& oracle, size_t stride = 1) {
  using Limits = std::numeric_limits<T>;
  const Figures& figures = oracle.figures;
  const Format format(figures.name);
  std::vector<T> x = oracle.boundaries<T>(stride);
  for (const T extreme : {T{0}, Limits::denorm_min(), Limits::min(), Limits::max(),
                          Limits::infinity(), Limits::quiet_NaN(), Limits::signaling_NaN()}) {
    x.insert(x.end(), {extreme, -extreme});
  }
  const auto codable = std::ssize(x) - (figures.nan_code ? 0 : 4);
  for (const Rounding rounding : kRoundings) {
    SCOPED_TRACE(to_string(rounding));
    const CastOptions options = {.rounding = rounding, .random = kRandom};
    const std::vector<T> wanted = rounded<T>(oracle, x, rounding);
    std::vector<uint32_t> codes(codable);
    for (int64_t i = 0; i < codable; ++i) codes[i] = oracle.code(wanted[i]);
    const std::vector<uint8_t> packed = pack(codes, figures.bits);
    for_each_engine([&](const Engine& engine) {
      EXPECT_TRUE(same_bits(engine.quantized<T>(view_of(x), format, options), wanted, x));
      const Encoded encoded = engine.encoded(view_of(x).slice(0, 0, codable), format, options);
      EXPECT_TRUE(same_bits(bytes_of(encoded.codes()), packed));
    });
  }
}

class NamedElement : public ::testing::TestWithParam<std::string> {
 protected:
  const Oracle& oracle_ = Oracle::of(GetParam());
};

INSTANTIATE_TEST_SUITE_P(All, NamedElement,
                         ::testing::Values("bf16", "fp16", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz",
                                           "e3m2", "e2m3", "e2m1", "e8m0"),
                         [](const auto& given) { return given.param; });

TEST_P(NamedElement, RoundsEveryBoundaryFromFp32) { check_boundaries<float>(oracle_); }

TEST_P(NamedElement, RoundsEveryBoundaryFromFp64) { check_boundaries<double>(oracle_); }

TEST_P(NamedElement, RoundsEveryFp16AndBf16Input) {
  std::vector<uint16_t> codes(1 << 16);
  std::iota(codes.begin(), codes.end(), 0);
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    SCOPED_TRACE(to_string(dtype));
    const Oracle& input = Oracle::of(std::string(to_string(dtype)));
    std::vector<double> x(codes.size());
    for (const uint16_t code : codes) x[code] = input.value(code);
    const Tensor tensor = Tensor::view(codes.data(), dtype, {std::ssize(codes)});
    for (const Rounding rounding : kRoundings) {
      SCOPED_TRACE(to_string(rounding));
      const auto wanted = rounded<float>(oracle_, x, rounding);
      for_each_engine([&](const Engine& engine) {
        const CastOptions options = {.rounding = rounding, .random = kRandom};
        EXPECT_TRUE(same_bits(engine.quantized(tensor, GetParam(), options), wanted, x));
      });
    }
  }
}

TEST_P(NamedElement, DecodesEveryCode) {
  std::vector<uint32_t> codes(1 << oracle_.figures.bits);
  std::iota(codes.begin(), codes.end(), 0);
  std::vector<double> wanted(codes.size());
  for (const uint32_t code : codes) wanted[code] = oracle_.value(code);
  const Encoded encoded(GetParam(), {std::ssize(codes)}, 0,
                        byte_tensor(pack(codes, oracle_.figures.bits)));
  for_each_engine([&](const Engine& engine) {
    EXPECT_TRUE(same_bits(engine.decoded<double>(encoded), wanted, codes));
    EXPECT_TRUE(same_bits(engine.decoded<float>(encoded), {wanted.begin(), wanted.end()}, codes));
  });
}

TEST(Tf32, RoundsASampleOfBoundaries) {
  check_boundaries<float>(Oracle::of("tf32"), 101);
  check_boundaries<double>(Oracle::of("tf32"), 101);
}

// QPyTorch's floats reserve no code; one has no mantissa, and one a bias of its own.
TEST(CustomFloat, RoundsEveryBoundary) {
  for (const Figures& figures : std::vector<Figures>{
           {"float(e=4,m=3,specials=none)", 8, 3, 0x1p-6, 480},
           {"float(e=5,m=2,specials=none)", 8, 2, 0x1p-14, 114688},
           {"float(e=3,m=0,specials=none)", 4, 0, 0x1p-2, 16},
           {"float(e=4,m=3,bias=11,specials=fnuz)", 8, 3, 0x1p-10, 30, 0x80, false, false},
           {"float(e=3,m=3)", 7, 3, 0x1p-2, 15, 0x3c, true},
           {"fixed(wl=5,fl=2,symmetric=true)",
            5,
            3,
            2,
            3.75,
            {},
            false,
            false,
            Figures::twos_complement}}) {
    SCOPED_TRACE(figures.name);
    check_boundaries<float>(Oracle(figures));
    check_boundaries<double>(Oracle(figures));
  }
}

TEST(Fp32, RoundsFp64AsTheProcessorDoes) {
  std::vector<double> x;
  for (const float low : Oracle::of("bf16").boundaries<float>(53)) {
    const double middle = (double{low} + std::nextafter(low, 0.0F)) / 2;
    x.insert(x.end(), {middle, std::nextafter(middle, 0.0), std::nextafter(middle, 2 * middle)});
  }
  for_each_engine([&](const Engine& engine) {
    EXPECT_TRUE(same_bits(engine.quantized(view_of(x), "fp32"), {x.begin(), x.end()}, x));
  });
}

}  // namespace
}  // namespace narrowcast::testing
