// Wrong kernels never win, and right ones are never taken for wrong.
#include <fmt/format.h>

#include "support/errors.h"
#include "support/random_format.h"
#include "tuning/fixture.h"

namespace narrowcast::testing {
namespace {

using enum Method;
using ::testing::HasSubstr;
using tuning::Status;

class Verification : public TuningTest {
 protected:
  // Both as the default, and as the fastest challenger.
  void expect_rejected(Method method, const Problem& problem, const std::string& reason = "") {
    const MockKernel impostor = {"impostor", 0.03, method};
    const MockKernel honest = {"honest", 0.1};
    for (const auto& kernels : {std::vector{impostor, honest}, std::vector{honest, impostor}}) {
      mock().own.kernels = kernels;
      use_fresh_store();
      EXPECT_EQ(problem.run(), "mock/honest") << only_record().key.problem;
      const tuning::Result result = result_of("impostor");
      EXPECT_EQ(result.status, Status::wrong);
      EXPECT_THAT(result.reason, HasSubstr(reason));
      EXPECT_FALSE(result.seconds);
    }
  }

  // With no time to race, the first kernel wins exactly if it passes.
  void verify_only() {
    limits.effort.most_seconds = 0;
    settings.store = "/dev/null";
    restart();
    errors_of([&] { tuning::recall(settings.store, {}); });
  }
  ::testing::AssertionResult passes(Method method, const Problem& problem) {
    mock().own.kernels = {{"alone", 0.1, method}};
    restart();
    try {
      problem.run();
      EXPECT_GT(mock().events, 0) << "the kernel ran without a search";
      return ::testing::AssertionSuccess();
    } catch (const InvalidArgument&) {
      throw;
    } catch (const Error& error) {
      return ::testing::AssertionFailure() << error.what();
    }
  }
};

TEST_F(Verification, RejectsNarrowMultipliersAtAnyDepth) {
  for (const int64_t k : {1, 64, 4096}) {
    SCOPED_TRACE(k);
    const Problem problem = {.m = 3, .n = 4, .k = k};
    expect_rejected(tf32_a, problem, "A random");
    expect_rejected(tf32_b, problem, "B random");
    expect_rejected(bf16_products, problem);
    expect_rejected(one_bit_short, problem);
  }
}

TEST_F(Verification, RejectsTf32BehindANarrowOutputAndAddends) {
  expect_rejected(tf32_a, {.m = 16, .n = 16, .k = 64, .d_type = DType::bf16});
  expect_rejected(tf32_b, {.k = 64, .c = Addend::in_place, .bias = true});
}

TEST_F(Verification, RejectsANarrowAccumulator) {
  for (const char* format : {"fp32", "bf16", "mxfp8", "fp8", "e4m3fn", "e5m2"}) {
    expect_rejected(bf16_sums, {.m = 4, .n = 4, .k = 256, .a = {format}, .b = {format}}, "dense");
  }
}

TEST_F(Verification, RejectsSkippedRoundingInEveryNamedFormat) {
  verify_only();
  for (const std::string_view name : Format::names()) {
    if (name == "fp32") continue;
    const Problem problem = {.m = 4, .n = 4, .k = 64, .a = {name}, .b = {name}};
    EXPECT_TRUE(passes(in_order, problem)) << name;
    EXPECT_FALSE(passes(unrounded_a, problem)) << name;
    EXPECT_FALSE(passes(unrounded_b, problem)) << name;
  }
}

TEST_F(Verification, RejectsTheWrongRoundingAndTheWrongRandomBits) {
  for (const Rounding rounding :
       {Rounding::toward_zero, Rounding::up, Rounding::down, Rounding::odd, Rounding::stochastic}) {
    expect_rejected(always_nearest, {.k = 32, .b = {"mxfp8", rounding}});
  }
  expect_rejected(ignores_offset, {.k = 32, .a = {"nvfp4", Rounding::stochastic}});
}

TEST_F(Verification, RejectsFaultsOfTheEpilogue) {
  expect_rejected(ignores_alpha, {}, "alpha -0.5");
  expect_rejected(ignores_bias, {.bias = true});
  expect_rejected(reads_d, {}, "nan");
  expect_rejected(truncates_output, {.d_type = DType::bf16});
  expect_rejected(truncates_output, {.d_type = DType::fp16});
  for (const Addend c : {Addend::separate, Addend::in_place}) {
    expect_rejected(beta_is_one, {.c = c}, "beta 2");
    expect_rejected(overwrites_if_beta_is_one, {.c = c});
  }
}

TEST_F(Verification, AKernelThatIsWrongOnlyWithBetaStillWinsWithout) {
  mock().own.kernels = {{"honest", 2e-3}, {"partly", 1e-3, beta_is_one}};
  EXPECT_EQ(Problem{}.run(), "mock/partly");
  EXPECT_EQ(Problem{.c = Addend::separate}.run(), "mock/honest");
}

TEST_F(Verification, RejectsWrongEdgeTilesEvenIfTheShapeHasNone) {
  expect_rejected(short_sums_in_edge_tiles, {.n = 13});
  expect_rejected(short_sums_in_edge_tiles, {.m = 16, .n = 16, .k = 16}, "at 15x15x15");
}

TEST_F(Verification, CoversEveryOutput) {
  expect_rejected(one_term_lost, {.m = 80, .n = 4, .k = 100}, "D[70]");
  expect_rejected(one_term_lost, {.m = 80, .n = 4, .k = 100, .d_type = DType::bf16}, "D[70]");
  expect_rejected(last_output_unwritten, {});
  expect_rejected(last_output_unwritten, {.d_type = DType::fp16, .c = Addend::in_place});
  expect_rejected(first_batch_of_b, {.batch = 3});
}

TEST_F(Verification, RejectsWritesOutsideD) {
  expect_rejected(writes_before, {}, "outside D");
  expect_rejected(writes_after, {}, "outside D");
  expect_rejected(writes_before, {.d_layout = Layout::reversed}, "outside D");
  expect_rejected(adds_in_gaps, {.d_layout = Layout::padded}, "outside D");
}

TEST_F(Verification, NoRightKernelIsAnErrorAndIsNotStored) {
  mock().own.kernels = {{"first", 1e-3, tf32_a}, {.name = "second", .fails_from_run = 0}};
  EXPECT_TRUE(refuses<Error>([] { Problem{}.run(); },
                             {"gemm 8x8x8", "mock/first (wrong)", "illegal instruction"}));
  EXPECT_TRUE(records().empty());
}

Side random_side(Random& random) {
  const auto names = Format::names();
  Side side = {
      random.one_in(2) ? random_format(random) : Format(names[random.bits() % names.size()]),
      static_cast<Rounding>(random.between(0, 7)),
      random.one_of({DType::fp32, DType::fp32, DType::bf16, DType::fp16, DType::fp64}),
      static_cast<Layout>(random.between(0, 5))};
  const nc_element& element = side.format.description().element;
  side.encoded = random.one_in(4) && element.bits <= 32 && element.overflow != NC_OVERFLOW_NONE;
  side.shared = random.one_in(3);
  return side;
}

Problem random_problem(Random& random) {
  return {.m = random.between(1, 9),
          .n = random.between(1, 9),
          .k = random.one_of({0, 1, 5, 16, 33, 40, 130}),
          .batch = random.one_of({1, 1, 3}),
          .a = random_side(random),
          .b = random_side(random),
          .d_type = random.one_of({DType::fp32, DType::bf16, DType::fp16, DType::fp64}),
          .d_layout = static_cast<Layout>(random.between(0, 4)),
          .c = static_cast<Addend>(random.between(0, 2)),
          .c_layout = static_cast<Layout>(random.between(0, 5)),
          .bias = random.one_in(2)};
}

std::string text_of(const Side& side) {
  return fmt::format("{} {} {} layout {}{}", side.format.name(), to_string(side.rounding),
                     to_string(side.dtype), static_cast<int>(side.layout),
                     side.encoded ? " encoded" : "");
}

std::string text_of(const Problem& problem) {
  return fmt::format("A: {}; B: {}; D: {}", text_of(problem.a), text_of(problem.b),
                     to_string(problem.d_type));
}

TEST_F(Verification, AcceptsEveryRightMethodOnAnyProblem) {
  verify_only();
  Random random(1);
  for (int i = 0; i < 600; ++i) {
    const Problem problem = random_problem(random);
    EXPECT_TRUE(passes(i % 2 == 0 ? in_order : backwards_in_fp64, problem)) << text_of(problem);
  }
}

TEST_F(Verification, AcceptsScalesAppliedLast) {
  verify_only();
  for (const char* format : {"fp8", "fp8(block=1x16)", "fp8(block=4x4,scale=pow2)", "nvfp4",
                             "fixed(wl=8,fl=0,scale=amax)", "fp16(scale=amax)"}) {
    for (const DType type : {DType::fp32, DType::bf16}) {
      for (const Rounding rounding : {Rounding::nearest, Rounding::down, Rounding::stochastic}) {
        const Side side = {format, rounding, type};
        const Problem problem = {.k = 100, .a = side, .b = side, .d_type = type, .bias = true};
        EXPECT_TRUE(passes(scales_last, problem)) << text_of(problem);
      }
    }
  }
}

TEST_F(Verification, AcceptsLongSumsInEveryOutputType) {
  verify_only();
  for (const char* format : {"fp32", "e8m0", "nvfp4", "mxint8"}) {
    for (const DType type : {DType::fp32, DType::fp16, DType::bf16}) {
      const Problem problem = {
          .m = 1, .n = 2, .k = 20'000, .a = {format}, .b = {format}, .d_type = type};
      EXPECT_TRUE(passes(in_order, problem)) << text_of(problem);
    }
  }
}

TEST_F(Verification, AcceptsEveryKernelOfTheCpu) {
  limits.effort.exhaustive = true;
  Random random(2);
  for (int i = 0; i < 60; ++i) {
    const Problem problem = random_problem(random);
    use_fresh_store();
    problem.run(Device());
    for (const tuning::Result& result : only_record().outcome.results) {
      EXPECT_EQ(result.status, Status::ok) << text_of(problem) << ": " << result.reason;
    }
  }
}

}  // namespace
}  // namespace narrowcast::testing
