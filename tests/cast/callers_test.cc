// What callers may bring: bad arguments, empty tensors, their own floating-point modes, and forks.
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cmath>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "cast/engines.h"
#include "support/errors.h"
#include "support/random.h"

namespace narrowcast::testing {
namespace {

using Floats = std::vector<float>;

Floats random_values(size_t count, int exponent) {
  Random random(count);
  Floats x(count);
  for (float& value : x) value = static_cast<float>(std::ldexp(random.real(), exponent));
  return x;
}

TEST(BadInput, QuantizeNamesWhatItGotAndWhatItWants) {
  const Tensor x = Tensor::zeros({3, 4});
  EXPECT_REFUSED(quantize(x, "bf16", Tensor::empty({4, 3})), "out is 4x3", "3x4");
  EXPECT_REFUSED(quantize(x, "bf16", Tensor::empty({12})), "out is 12", "3x4");
  EXPECT_REFUSED(quantize(x, "bf16", Tensor::empty({3, 4}, DType::int32)), "int32", "fp32");
  EXPECT_REFUSED(quantize(Tensor::zeros({3, 4}, DType::uint8), "bf16", x), "x is uint8");
  EXPECT_REFUSED(quantize(Tensor(), "bf16", x), "x is absent");
  EXPECT_REFUSED(quantize(x, "mxfp8", x, {.axis = 2}), "axis is 2", "-2 to 1");
  EXPECT_REFUSED(quantize(x, "mxfp8", x, {.axis = -3}), "axis is -3", "-2 to 1");
  EXPECT_REFUSED(quantize(x, "mxfp8", x, {static_cast<Rounding>(8)}), "rounding", "8");
}

TEST(BadInput, AnOutputThatOverlapsIsRefusedAndLeftAlone) {
  Floats memory(16, 1.1F);
  const Tensor all = view_of(memory);
  const Tensor square = all.reshaped({4, 4});
  EXPECT_REFUSED(quantize(all.slice(0, 0, 8), "e2m1", all.slice(0, 1, 9)), "overlaps");
  EXPECT_REFUSED(quantize(square, "e2m1", square.transposed()), "overlaps");
  EXPECT_REFUSED(quantize(all, "e2m1", Tensor::view(memory.data(), DType::bf16, {16})), "overlaps");
  const Tensor broadcast = Tensor::view(memory.data(), DType::fp32, {4, 4}, {0, 1});
  EXPECT_REFUSED(quantize(Tensor::zeros({4, 4}), "e2m1", broadcast), "overlap each other");
  const Encoded inside("e4m3fn", {16}, 0, Tensor::view(memory.data(), DType::uint8, {16}));
  EXPECT_REFUSED(encode(all, inside), "overlaps");
  EXPECT_REFUSED(decode(inside, all), "overlaps");
  EXPECT_EQ(memory, Floats(16, 1.1F));

  quantize(square.slice(1, 0, 2), "e2m1", square.slice(1, 2, 4));
  EXPECT_EQ(Floats(memory.begin(), memory.begin() + 4), (Floats{1.1F, 1.1F, 1, 1}));
}

TEST(BadInput, NanCannotBeEncodedWithoutACode) {
  for (const size_t position : {0, 77, 69999}) {
    Floats x(70000);
    x[position] = NAN;
    for_each_vector_target([&] {
      EXPECT_REFUSED(encode(view_of(x), "e2m1"), "NaN", "e2m1");
      EXPECT_REFUSED(encode(view_of(x), "fixed(wl=8,fl=4)"), "NaN", "fixed(wl=8,fl=4)");
    });
  }
}

TEST(BadInput, SomeFormatsHaveNoEncoding) {
  const Tensor x = Tensor::zeros({4});
  EXPECT_REFUSED(encode(x, "float(e=11,m=30)"), "42 bits", "32");
  EXPECT_REFUSED(encode(x, "fixed(wl=8,fl=4,overflow=none)"), "cannot be encoded");
}

TEST(BadInput, StoredPartsMustFitTheFormatAndShape) {
  const Tensor codes = Tensor::zeros({2, 32}, DType::uint8);
  const Tensor scales = Tensor::zeros({2, 2}, DType::uint8);
  const Encoded good("mxfp4", {2, 64}, 1, codes, scales);
  EXPECT_REFUSED(Encoded("mxfp8", {2, 64}, 1, codes, scales), "codes is 2x32", "2x64");
  EXPECT_REFUSED(Encoded("mxfp4", {2, 64}, 0, codes, scales), "scales is 2x2", "1x64");
  EXPECT_REFUSED(Encoded("mxfp4", {2, 64}, 1, codes), "needs scales");
  EXPECT_REFUSED(Encoded("e2m1", {2, 64}, 1, codes, scales), "has no scales");
  EXPECT_REFUSED(Encoded("nvfp4(block=32)", {2, 64}, 1, codes, scales), "needs tensor_scale");
  EXPECT_REFUSED(Encoded("mxfp4", {2, 64}, 1, codes, scales.transposed()), "contiguous");
  EXPECT_REFUSED(Encoded("mxfp4", {2, 64}, 1, codes, Tensor::zeros({2, 2})), "fp32", "uint8");
  EXPECT_REFUSED(Encoded::shapes("mxfp4", {2, -64}, 1), "2x-64", "negative");
  EXPECT_REFUSED(Encoded::shapes("mxfp6_e2m3", {INT64_MAX}, 0), "overflows");
  EXPECT_REFUSED(Encoded::empty("mxfp4", {1LL << 40, 1LL << 40}), "overflows");
  EXPECT_REFUSED(decode(good, Tensor::empty({64, 2})), "64x2", "2x64");
  EXPECT_REFUSED(encode(Tensor::zeros({2, 63}), good), "2x63", "2x64");
  EXPECT_REFUSED(encode(Tensor::zeros({64, 2}), good.transposed()), "transposed");
  EXPECT_REFUSED(Encoded::empty("mxfp4", {64}).transposed(), "two axes");
}

TEST(Edges, EmptyTensorsWork) {
  for (const std::string_view name : Format::names()) {
    for (const auto& shape : std::vector<std::vector<int64_t>>{{0}, {0, 40}, {40, 0}, {2, 0, 3}}) {
      const Tensor x = Tensor::view(nullptr, DType::fp32, shape);
      quantize(x, name, x);
      const Encoded encoded = encode(x, name, {Rounding::stochastic, 0});
      EXPECT_EQ(encoded.codes().count(), 0);
      EXPECT_EQ(encoded.scales().count(), 0);
      decode(encoded, Tensor::empty(shape, DType::bf16));
    }
  }
  EXPECT_EQ(*encode(Tensor::empty({0}), "nvfp4").tensor_scale().data<float>(), 1);
}

TEST(Edges, ScalarsWork) {
  float value = 5.2F;
  const Tensor scalar = Tensor::view(&value, DType::fp32, {});
  for (const auto& [format, wanted] :
       {std::pair("e2m1", 6.0F), {"mxfp6_e3m2", 5.0F}, {"bfp(wl=3)", 6.0F}}) {
    EXPECT_EQ(kKernels.quantized(scalar, format), Floats{wanted}) << format;
    EXPECT_EQ(kKernels.decoded(encode(scalar, format)), Floats{wanted}) << format;
  }
}

// Past half of the last-level cache, stores take another path.
TEST(Edges, AnOutputLargerThanTheCacheIsRightAtAnyAlignment) {
  constexpr int64_t kRows = 1100;
  constexpr int64_t kCols = 4099;
  const Floats row = random_values(kCols, 3);
  const Tensor x =
      Tensor::view(const_cast<float*>(row.data()), DType::fp32, {kRows, kCols}, {0, 1});
  Floats out(kRows * kCols);
  for (const char* format : {"e4m3fn", "mxfp4"}) {
    const Floats wanted = kReference.quantized(view_of(row), format);
    for_each_vector_target([&] {
      std::fill(out.begin(), out.end(), 42);
      quantize(x, format, view_of(out, {kRows, kCols}));
      int wrong_rows = 0;
      for (auto first = out.begin(); first != out.end(); first += kCols) {
        wrong_rows += same_bits({first, first + kCols}, wanted) ? 0 : 1;
      }
      EXPECT_EQ(wrong_rows, 0) << format;
    });
  }
}

// The caller's modes reach the pool's threads too, as they do under torch.set_flush_denormal.
void expect_no_effect(const std::function<void()>& set_mode, const std::function<bool()>& is_set) {
  const ScopedThreads threads(2);
  for (const int exponent : {-128, 2}) {
    const Floats x = random_values(70000, exponent);
    for (const char* name : {"bf16", "e4m3fn", "e8m0", "fixed(wl=8,fl=4)", "mxfp8", "mxint8",
                             "mxfp4(scale=rceil)", "fp8", "nvfp4"}) {
      const Format format(name);
      const Floats wanted = kReference.quantized(view_of(x), format);
      for_each_vector_target([&] {
        std::fenv_t saved;
        std::fegetenv(&saved);
#pragma omp parallel
        set_mode();
        const Floats quantized = kKernels.quantized(view_of(x), format);
        const Floats decoded = kKernels.decoded(encode(view_of(x), format));
        const bool was_restored = is_set();
#pragma omp parallel
        std::fesetenv(&saved);
        EXPECT_TRUE(was_restored);
        EXPECT_TRUE(same_bits(quantized, wanted, x)) << name;
        EXPECT_TRUE(same_bits(decoded, wanted, x)) << name;
      });
    }
  }
}

TEST(Caller, FlushToZeroChangesNoBit) {
#if defined(__x86_64__)
  static constexpr unsigned kFlush = 0x8040;
  expect_no_effect([] { _mm_setcsr(_mm_getcsr() | kFlush); },
                   [] { return (_mm_getcsr() & kFlush) == kFlush; });
#else
  GTEST_SKIP() << "this test sets flush-to-zero on x86-64 only";
#endif
}

TEST(Caller, TheProcessorsRoundingModeChangesNoBit) {
  expect_no_effect([] { std::fesetround(FE_UPWARD); },
                   [] { return std::fegetround() == FE_UPWARD; });
}

TEST(Caller, ThreadsMayCastAtTheSameTime) {
  const Floats x = random_values(50000, 0);
  const Floats wanted = kReference.quantized(view_of(x), "nvfp4");
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([&] {
      for (int round = 0; round < 5; ++round) {
        EXPECT_TRUE(same_bits(kKernels.decoded(encode(view_of(x), "nvfp4")), wanted));
      }
    });
  }
}

TEST(Caller, AForkedChildCanCastAfterItsParentUsedThreads) {
  const ScopedThreads threads(2);
  const Floats x = random_values(200000, 0);
  const Floats wanted = kKernels.quantized(view_of(x), "mxfp8");
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(60);  // turns a hang into a failure
    _exit(kKernels.quantized(view_of(x), "mxfp8") == wanted ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace narrowcast::testing
