// Scaled formats against plain renderings of the OCP MX rules and Transformer Engine's recipes.
#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "cast/engines.h"
#include "cast/oracle.h"
#include "support/random.h"

namespace narrowcast::testing {
namespace {

constexpr RandomBits kScaleBits = {11, 22, 33};

struct Scheme {
  std::string format;
  std::string element;
  std::string rule;
  int64_t block_rows;
  int64_t block_cols;
};

struct Rendering {
  std::vector<double> values;
  std::vector<uint32_t> codes;
  std::vector<uint32_t> scales;
  float tensor_scale = 1;
};

int floor_log2(double x) { return x == 0 ? -2000 : std::ilogb(x); }
int ceil_log2(double x) { return floor_log2(x) + (x > std::ldexp(1, floor_log2(x)) ? 1 : 0); }

int mx_exponent(const std::string& rule, double amax, const Figures& element) {
  const int emax = floor_log2(element.max);
  int exponent = floor_log2(amax) - emax;
  if (rule == "ceil") exponent = ceil_log2(amax) - emax;
  if (rule == "rceil") {
    exponent = ceil_log2(static_cast<float>(amax) * (1 / static_cast<float>(element.max)));
  }
  if (rule == "even" && amax > 0) {
    const double units = std::round(std::ldexp(amax, element.mantissa_bits - floor_log2(amax)));
    exponent += floor_log2(units) - element.mantissa_bits;
  }
  return std::clamp(exponent, -127, 127);
}

// A scaled input that underflowed is still not zero, which matters to directed roundings.
double not_lost(double scaled, double x) {
  return scaled == 0 && x != 0 ? std::copysign(DBL_TRUE_MIN, x) : scaled;
}

template <class T>
Rendering render(const Scheme& scheme, const std::vector<T>& x, int64_t cols, Rounding rounding) {
  const Oracle& element = Oracle::of(scheme.element);
  const auto noise = oracle_noise(kScaleBits, x.size());
  const int64_t rows = std::ssize(x) / cols;
  Rendering result = {std::vector<double>(x.size()), std::vector<uint32_t>(x.size()), {}};
  float tensor_amax = 0;
  for (const T value : x) tensor_amax = std::max(tensor_amax, std::fabs(static_cast<float>(value)));
  const float g = tensor_amax == 0 ? 1 : std::min(2688 / tensor_amax, FLT_MAX);
  const float d = result.tensor_scale = 1 / g;

  for (int64_t top = 0; top < rows; top += scheme.block_rows) {
    for (int64_t left = 0; left < cols; left += scheme.block_cols) {
      std::vector<int64_t> block;
      double amax = 0;
      for (int64_t r = top; r < std::min(rows, top + scheme.block_rows); ++r) {
        for (int64_t c = left; c < std::min(cols, left + scheme.block_cols); ++c) {
          block.push_back(r * cols + c);
          amax = std::max<double>(amax, std::fabs(x[block.back()]));
        }
      }
      const auto convert = [&](const auto& scale_down, const auto& scale_up) {
        for (const int64_t i : block) {
          const double q = element.round(scale_down(x[i]), rounding, noise[i], true);
          result.codes[i] = element.code(q);
          result.values[i] = scale_up(q);
        }
      };
      const auto convert_in_fp32 = [&](float multiplier, float scale, float outer) {
        convert([&](float v) { return not_lost(v * multiplier, v); },
                [&](float q) { return std::clamp(q * scale * outer, -FLT_MAX, FLT_MAX); });
      };
      const auto amax32 = static_cast<float>(amax);
      if (scheme.rule == "nvfp4") {
        const Oracle& e4m3 = Oracle::of("e4m3fn");
        const auto s = static_cast<float>(e4m3.round(amax32 * (g * (1.0F / 6)), Rounding::nearest));
        result.scales.push_back(e4m3.code(s));
        convert_in_fp32(std::min(1 / (s * d), FLT_MAX), s, d);
      } else if (scheme.rule == "amax" || scheme.rule == "pow2") {
        const auto max = static_cast<float>(element.figures.max);
        float multiplier = amax32 == 0 ? 1 : std::min(max / amax32, FLT_MAX);
        if (scheme.rule == "pow2") multiplier = std::ldexp(1.0F, floor_log2(multiplier));
        result.scales.push_back(std::bit_cast<uint32_t>(1 / multiplier));
        convert_in_fp32(multiplier, 1 / multiplier, 1);
      } else {
        const int exponent = mx_exponent(scheme.rule, amax, element.figures);
        result.scales.push_back(exponent + 127);
        convert([&](double v) { return not_lost(std::ldexp(v, -exponent), v); },
                [&](double q) { return std::ldexp(q, exponent); });
      }
    }
  }
  return result;
}

template <class T>
std::vector<T> saturated(const std::vector<double>& values) {
  constexpr double kMax = std::numeric_limits<T>::max();
  std::vector<T> result;
  result.reserve(values.size());
  for (const double v : values) {
    result.push_back(static_cast<T>(std::isfinite(v) ? std::clamp(v, -kMax, kMax) : v));
  }
  return result;
}

// `cols` is a multiple of 4, so that rows of codes need no padding.
template <class T>
void check(const Scheme& scheme, const std::vector<T>& x, int64_t cols,
           const std::vector<Rounding>& roundings = kRoundings) {
  SCOPED_TRACE(scheme.format + (sizeof(T) == 4 ? " from fp32" : " from fp64"));
  const Format format(scheme.format);
  const Tensor tensor = view_of(x, {std::ssize(x) / cols, cols});
  const int scale_bits = scheme.rule == "amax" || scheme.rule == "pow2" ? 32 : 8;
  for (const Rounding rounding : roundings) {
    SCOPED_TRACE(to_string(rounding));
    const Rendering wanted = render(scheme, x, cols, rounding);
    const auto values = saturated<T>(wanted.values);
    const auto codes = pack(wanted.codes, Oracle::of(scheme.element).figures.bits);
    const auto scales = pack(wanted.scales, scale_bits);
    for_each_engine([&](const Engine& engine) {
      const CastOptions options = {.rounding = rounding, .random = kScaleBits};
      EXPECT_TRUE(same_bits(engine.quantized<T>(tensor, format, options), values, x));
      const Encoded encoded = engine.encoded(tensor, format, options);
      EXPECT_TRUE(same_bits(bytes_of(encoded.codes()), codes));
      EXPECT_TRUE(same_bits(bytes_of(encoded.scales()), scales));
      if (scheme.rule == "nvfp4") {
        EXPECT_EQ(*encoded.tensor_scale().data<float>(), wanted.tensor_scale);
      }
      EXPECT_TRUE(same_bits(engine.decoded<T>(encoded), values, x));
    });
  }
}

// Appends every boundary of the element times `scale`, in blocks that each start with the largest
// value, which holds the block's scale still.
template <class T>
void add_boundaries(std::vector<T>& x, const Oracle& element, double scale, size_t block) {
  for (const T point : element.boundaries<T>()) {
    if (x.size() % block == 0) x.push_back(static_cast<T>(element.figures.max * scale));
    x.push_back(static_cast<T>(std::clamp<double>(point * scale, -FLT_MAX, FLT_MAX)));
  }
  x.resize((x.size() + block - 1) / block * block);
}

std::vector<float> random_matrix(int64_t rows, int64_t cols, int exponent) {
  Random random(rows);
  std::vector<float> x(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i) {
    // Rows and stretches of a row differ in size, so a scale from the wrong block shows.
    const auto shift = static_cast<int>(i / cols % 13 + i % cols / 16 % 7);
    x[i] = static_cast<float>(std::ldexp(random.real(), exponent - shift));
  }
  return x;
}

class Microscaled : public ::testing::TestWithParam<std::pair<std::string, std::string>> {
 protected:
  static Scheme with_rule(const std::string& rule) {
    const auto& [name, element] = GetParam();
    return {rule == "floor" ? name : name + "(scale=" + rule + ")", element, rule, 1, 32};
  }
  const Oracle& element_ = Oracle::of(GetParam().second);
};

INSTANTIATE_TEST_SUITE_P(All, Microscaled,
                         ::testing::Values(std::pair("mxfp8", "e4m3fn"),
                                           std::pair("mxfp8_e5m2", "e5m2"),
                                           std::pair("mxfp6_e3m2", "e3m2"),
                                           std::pair("mxfp6_e2m3", "e2m3"),
                                           std::pair("mxfp4", "e2m1"), std::pair("mxint8", "int8")),
                         [](const auto& given) { return given.param.first; });

TEST_P(Microscaled, RoundsEveryElementBoundary) {
  std::vector<float> narrow;
  std::vector<double> wide;
  const int top = 127 - floor_log2(element_.figures.max);
  for (const int exponent : {-135, -127, -126, -115, -9, 0, 40, top}) {
    add_boundaries(narrow, element_, std::ldexp(1, exponent), 32);
    add_boundaries(wide, element_, std::ldexp(1, exponent), 32);
  }
  for (const char* rule : {"floor", "rceil"}) {
    check(with_rule(rule), narrow, 32);
    check(with_rule(rule), wide, 32);
  }
}

TEST_P(Microscaled, FollowsEachRuleAtEveryScaleBoundary) {
  const Figures& figures = element_.figures;
  std::vector<float> x;
  for (int exponent = -149; exponent <= 127; ++exponent) {
    // Where the exponent steps under floor and ceil, under rceil, and under even.
    for (const double significand : {1.0, std::ldexp(figures.max, -floor_log2(figures.max)),
                                     2 - std::ldexp(1, -figures.mantissa_bits - 1)}) {
      const auto edge = static_cast<float>(std::ldexp(significand, exponent));
      for (const float amax : {std::nextafter(edge, 0.0F), edge, std::nextafter(edge, FLT_MAX)}) {
        x.insert(x.end(), {amax / 3, -amax, 0, amax / 700});
      }
    }
  }
  x.insert(x.end(), {FLT_MAX, -FLT_MAX, 1, FLT_TRUE_MIN});
  for (const char* rule : {"floor", "ceil", "rceil", "even"}) {
    check(with_rule(rule), x, 4, {Rounding::nearest, Rounding::up});
    check(with_rule(rule), std::vector<double>(x.begin(), x.end()), 4, {Rounding::nearest});
  }
}

TEST_P(Microscaled, GivesAShortLastBlockItsOwnScale) {
  for (const int64_t cols : {40, 100, 2084})
    check(with_rule("floor"), random_matrix(3, cols, 4), cols);
}

TEST_P(Microscaled, DecodesEveryCodeUnderEveryScale) {
  const int bits = element_.figures.bits;
  std::vector<uint32_t> codes;
  std::vector<uint8_t> scales;
  std::vector<double> wanted;
  for (int scale = 0; scale < 256; ++scale) {
    for (int i = 0; i < std::max(32, 1 << bits); ++i) {
      if (i % 32 == 0) scales.push_back(scale);
      codes.push_back(i % (1 << bits));
      wanted.push_back(scale == 255 ? NAN : std::ldexp(element_.value(codes.back()), scale - 127));
    }
  }
  const Encoded encoded(GetParam().first, {std::ssize(codes)}, 0, byte_tensor(pack(codes, bits)),
                        byte_tensor(scales));
  for_each_engine([&](const Engine& engine) {
    EXPECT_TRUE(same_bits(engine.decoded<double>(encoded), wanted, codes));
    EXPECT_TRUE(same_bits(engine.decoded<float>(encoded), saturated<float>(wanted), codes));
  });
}

template <class T>
void check_fp8_boundaries(const Scheme& scheme) {
  const Oracle& element = Oracle::of(scheme.element);
  for (const double scale : {1.0, 0x1p-20, 0.0123, 7e30}) {
    std::vector<T> x;
    for (const T point : element.boundaries<T>()) {
      if (std::fabs(point) <= element.figures.max) x.push_back(static_cast<T>(point * scale));
    }
    x.resize(x.size() + 4 - x.size() % 4);
    check(scheme, x, 4);
  }
}

TEST(Fp8, RoundsEveryElementBoundaryUnderOneScale) {
  for (const Scheme& scheme : {Scheme{"fp8", "e4m3fn", "amax", 1 << 20, 1 << 20},
                               Scheme{"e5m2(scale=amax)", "e5m2", "amax", 1 << 20, 1 << 20}}) {
    check_fp8_boundaries<float>(scheme);
    check_fp8_boundaries<double>(scheme);
  }
}

TEST(ScaledInFp32, MatchesTheRecipesOnRaggedMatricesOfAnySize) {
  for (const Scheme& scheme :
       std::vector<Scheme>{{"fp8", "e4m3fn", "amax", 1 << 20, 1 << 20},
                           {"fp8(block=1xall)", "e4m3fn", "amax", 1, 1 << 20},
                           {"fp8(block=1x128)", "e4m3fn", "amax", 1, 128},
                           {"fp8(block=1x128,scale=pow2)", "e4m3fn", "pow2", 1, 128},
                           {"fp8(block=128x128,scale=pow2)", "e4m3fn", "pow2", 128, 128},
                           {"nvfp4", "e2m1", "nvfp4", 1, 16},
                           {"nvfp4(block=16x16)", "e2m1", "nvfp4", 16, 16}}) {
    check(scheme, random_matrix(131, 140, 3), 140, {Rounding::nearest, Rounding::stochastic});
    for (const int exponent : {-140, -118, 127}) {
      check(scheme, random_matrix(18, 36, exponent), 36, {Rounding::nearest, Rounding::down});
    }
  }
}

TEST(Nvfp4, RoundsEveryElementBoundaryAtEveryScaleBoundary) {
  for (const double tensor_scale : {1.0, 0.00731}) {
    std::vector<float> x;
    for (const float scale : Oracle::of("e4m3fn").boundaries<float>()) {
      if (std::signbit(scale) || scale > 448) continue;
      add_boundaries(x, Oracle::of("e2m1"), scale * tensor_scale, 16);
    }
    const auto limit = static_cast<float>(2688 * tensor_scale);
    for (float& value : x) value = std::clamp(value, -limit, limit);
    check({"nvfp4", "e2m1", "nvfp4", 1, 16}, x, 16);
  }
}

TEST(Nvfp4, DecodesEveryCodeUnderEveryScale) {
  const std::vector<float> tensor_scale = {0.37F};
  std::vector<uint32_t> codes;
  std::vector<uint8_t> scales;
  std::vector<float> wanted;
  for (int scale = 0; scale < 256; ++scale) {
    scales.push_back(scale);
    const auto s = static_cast<float>(Oracle::of("e4m3fn").value(scale));
    for (uint32_t code = 0; code < 16; ++code) {
      codes.push_back(code);
      const auto q = static_cast<float>(Oracle::of("e2m1").value(code));
      wanted.push_back(std::isnan(s) ? NAN : q * s * tensor_scale[0]);
    }
  }
  const Encoded encoded("nvfp4", {std::ssize(codes)}, 0, byte_tensor(pack(codes, 4)),
                        byte_tensor(scales), view_of(tensor_scale));
  for_each_engine([&](const Engine& engine) {
    EXPECT_TRUE(same_bits(engine.decoded(encoded), wanted, codes));
  });
}

}  // namespace
}  // namespace narrowcast::testing
