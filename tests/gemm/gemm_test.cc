// The public call, tuner included.
#include <cmath>
#include <numeric>

#include "gemm/problem.h"
#include "support/errors.h"

namespace narrowcast::testing {
namespace {

Tensor filled(Sizes shape, float value) {
  Tensor tensor = Tensor::empty(shape);
  std::fill_n(tensor.data<float>(), tensor.count(), value);
  return tensor;
}

double mean_of(const Tensor& x) {
  return std::accumulate(x.data<float>(), x.data<float>() + x.count(), 0.0) /
         static_cast<double>(x.count());
}

TEST(Gemm, MatchesFp64WhileItTunes) {
  Random random(5);
  for (int i = 0; i < 120; ++i) {
    const ProblemShape shape = {random.between(1, 2), random.between(1, 40), random.between(1, 40),
                                random.between(0, 300)};
    const GemmProblem problem(random, shape, i % 2 == 0);
    SCOPED_TRACE(problem.text());
    problem.reset_output();
    problem.run_public();
    ASSERT_TRUE(problem.check_output());
  }
}

// 1.25 lies midway between e2m1's 1 and 1.5. With shared bits the square's mean would be 1.625.
TEST(Gemm, OfTwoStochasticOperandsIsUnbiased) {
  constexpr int64_t kDepth = 1 << 16;
  const Tensor row = filled({1, kDepth}, 1.25F);
  const Tensor d = Tensor::empty({1, 1});
  for (const uint64_t other_stream : {0, 1}) {
    gemm({row, "e2m1", Rounding::stochastic, {.seed = 7}},
         {row.transposed(), "e2m1", Rounding::stochastic, {.seed = 7, .stream = other_stream}}, d);
    // A product's deviation is 0.45, so this is five standard errors.
    EXPECT_NEAR(mean_of(d) / kDepth, 1.25 * 1.25, 5 * 0.45 / std::sqrt(kDepth));
  }
}

TEST(Gemm, GivesAShortLastBlockItsOwnScale) {
  const Tensor x = filled({1, 40}, 256);
  std::fill_n(x.data<float>() + 32, 8, 0x1p-20F);
  const Tensor w = filled({40, 1}, 0);
  std::fill_n(w.data<float>() + 32, 8, 1.0F);
  const Tensor d = Tensor::empty({1, 1});
  gemm({x, "mxfp4"}, {w, "mxfp4"}, d);
  EXPECT_EQ(*d.data<float>(), 0x1p-17F);
}

TEST(Gemm, TakesAnFp8LayerOfAwkwardSize) {
  const Tensor d = Tensor::empty({5, 896});
  gemm({filled({5, 712}, 3.5), "fp8"}, {filled({896, 712}, 0.875).transposed(), "fp8"}, d);
  EXPECT_EQ(mean_of(d), 712 * 3.5 * 0.875);
}

TEST(Gemm, LeavesCUnreadWhenBetaIsZero) {
  const Tensor d = filled({3, 3}, NAN);
  gemm(filled({3, 2}, 1), filled({2, 3}, 2), d, {.beta = 0, .c = d});
  EXPECT_EQ(mean_of(d), 4);
}

TEST(Gemm, SpreadsNanOnlyToItsOwnRow) {
  const Tensor a = filled({2, 64}, 1);
  a.data<float>()[5] = INFINITY;
  const Tensor d = Tensor::empty({2, 1});
  gemm({a, "mxfp8"}, filled({64, 1}, 1), d);
  EXPECT_TRUE(std::isnan(d.data<float>()[0]));
  EXPECT_EQ(d.data<float>()[1], 64);
}

TEST(Gemm, OverflowsANarrowOutputToInf) {
  const Tensor d = Tensor::empty({1, 1}, DType::fp16);
  gemm(filled({1, 2}, 256), filled({2, 1}, 256), d);
  EXPECT_EQ(*d.data<uint16_t>(), 0x7c00);
}

TEST(Gemm, TakesABiasWithAnyStride) {
  std::vector<float> values = {1, 0, 2, 0};
  const Tensor d = Tensor::empty({1, 2});
  gemm(filled({1, 1}, 0), filled({1, 2}, 0), d,
       {.bias = Tensor::view(values.data(), DType::fp32, {2}, {2})});
  EXPECT_EQ(d.data<float>()[0], 1);
  EXPECT_EQ(d.data<float>()[1], 2);
}

TEST(Gemm, TakesEmptyTensors) {
  EXPECT_NO_THROW(gemm({filled({0, 4}, 1), "nvfp4"}, filled({4, 3}, 1), Tensor::empty({0, 3})));
  const Tensor d = filled({2, 3}, NAN);
  gemm({filled({2, 0}, 1), "fp8"}, {filled({0, 3}, 1), "mxfp8"}, d);
  EXPECT_EQ(mean_of(d), 0);
}

TEST(Gemm, RefusesBadInput) {
  const Tensor a = filled({4, 64}, 1);
  const Tensor b = filled({64, 4}, 1);
  const Tensor d = filled({4, 4}, 1);
  EXPECT_REFUSED(gemm(a, a, d), "A is 4x64", "B is 4x64", "inner sizes");
  EXPECT_REFUSED(gemm(a, b, filled({4, 5}, 1)), "D is 4x5", "4x4");
  EXPECT_REFUSED(gemm(filled({64}, 1), b, d), "A is 64", "matrix");
  EXPECT_REFUSED(gemm(filled({2, 4, 64}, 1), b, filled({3, 4, 4}, 1)), "batch sizes");
  EXPECT_REFUSED(gemm(Tensor::empty({4, 64}, DType::int32), b, d), "A is int32");
  EXPECT_REFUSED(gemm(a, b, d, {.beta = 1}), "C must be given");
  EXPECT_REFUSED(gemm(a, b, d, {.beta = 1, .c = d.transposed()}), "D overlaps", "C");
  EXPECT_REFUSED(gemm(a, b, d, {.bias = filled({5}, 1)}), "bias is 5", "4");
  EXPECT_REFUSED(gemm(d, d, d), "D overlaps A");
  EXPECT_REFUSED(gemm(a, encode(b, "mxfp8"), d), "B is encoded", "axis 1", "K");
}

}  // namespace
}  // namespace narrowcast::testing
