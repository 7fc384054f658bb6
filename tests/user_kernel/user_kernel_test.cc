// A program of its own, since a registered kernel stays for the life of the process.
#include "narrowcast/user_kernel.h"

#include <gmock/gmock.h>

#include <filesystem>

#include "gemm/problem.h"
#include "narrowcast/tuning.h"
#include "support/errors.h"
#include "tuning/store.h"

namespace narrowcast::testing {
namespace {

using ::testing::HasSubstr;

void plain_product(const Tensor& a, const Tensor& b, const Tensor& d, const Stream& /*stream*/) {
  const auto at = [](const Tensor& x, int64_t i, int64_t j) {
    return double{x.data<float>()[i * x.strides()[0] + j * x.strides()[1]]};
  };
  for (int64_t i = 0; i < d.count(); ++i) {
    double sum = 0;
    for (int64_t k = 0; k < a.size(1); ++k)
      sum += at(a, i / d.size(1), k) * at(b, k, i % d.size(1));
    d.data<float>()[i] = static_cast<float>(sum);
  }
}

class UserKernels : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::remove(store_); }
  void TearDown() override { std::filesystem::remove(store_); }

  void use(const std::string& kernel) const {
    Settings changed;
    changed.store = store_;
    changed.kernel = kernel;
    configure(changed);
  }

  tuning::Result result_of(const std::string& provider) const {
    for (const tuning::Record& record : tuning::all_records(store_)) {
      for (const tuning::Result& result : record.outcome.results) {
        if (result.provider == provider) return result;
      }
    }
    ADD_FAILURE() << provider << " did not race";
    return {};
  }

  static void multiply(int64_t m, const Format& format = {}) {
    gemm({Tensor::zeros({m, 64}), format}, {Tensor::zeros({64, 64}), format},
         Tensor::empty({m, 64}));
  }

 private:
  std::string store_ = ::testing::TempDir() + "user_kernels_" + std::to_string(getpid());
};

TEST_F(UserKernels, ServeEveryFormatLayoutAndEpilogue) {
  static int calls = 0;
  register_kernel({.name = "plain", .version = "1", .multiply = [](const auto&... arguments) {
                     ++calls;
                     plain_product(arguments...);
                   }});
  use("plain");
  Random random(1);
  for (int i = 0; i < 100; ++i) {
    const GemmProblem problem(
        random,
        {random.between(1, 2), random.between(1, 9), random.between(1, 20), random.between(1, 70)},
        true);
    SCOPED_TRACE(problem.text());
    problem.reset_output();
    problem.run_public();
    ASSERT_TRUE(problem.check_output());
  }
  EXPECT_GE(calls, 100);
}

TEST_F(UserKernels, RaceAndAreStoredUnderTheirVersion) {
  register_kernel({.name = "failing",
                   .version = "2.0",
                   .multiply = [](const auto&...) { throw std::runtime_error("no licence"); },
                   .accepts = [](int64_t m, int64_t, int64_t) { return m == 100; }});
  use("");
  multiply(100);
  const tuning::Result result = result_of("failing");
  EXPECT_EQ(result.version, "2.0");
  EXPECT_EQ(result.status, tuning::Status::failed);
  EXPECT_THAT(result.reason, HasSubstr("no licence"));
}

TEST_F(UserKernels, ThatAreFastButWrongAreRejected) {
  register_kernel({.name = "idle",
                   .version = "1",
                   .multiply = [](const auto&...) {},
                   .accepts = [](int64_t m, int64_t, int64_t) { return m == 1000; }});
  use("");
  multiply(1000);
  EXPECT_EQ(result_of("idle").status, tuning::Status::wrong);
}

TEST_F(UserKernels, WithAFormatGetUnroundedOperandsOfThatFormatAlone) {
  register_kernel({.name = "unrounding",
                   .version = "1",
                   .multiply = plain_product,
                   .format = "e2m3(zero=unsigned)"});
  use("unrounding");
  std::array<float, 2> values = {1.01F, 0};
  const Tensor x = Tensor::view(values.data(), DType::fp32, {1, 1});
  gemm({x, "e2m3(zero=unsigned)"}, {x, "e2m3(zero=unsigned)"},
       Tensor::view(&values[1], DType::fp32, {1, 1}));
  EXPECT_EQ(values[1], 1.01F * 1.01F);
  EXPECT_REFUSED(multiply(4, "mxfp8"), "NARROWCAST_KERNEL");
}

TEST_F(UserKernels, NeedAPlainUnusedNameAndAFunction) {
  EXPECT_REFUSED(register_kernel({"a/b", "1", plain_product}), "name is 'a/b'");
  EXPECT_REFUSED(register_kernel({"a", "", plain_product}), "version is ''");
  EXPECT_REFUSED(register_kernel({"a", "1", nullptr}), "no function");
  EXPECT_REFUSED(register_kernel({"narrowcast", "1", plain_product}), "already loaded");
}

}  // namespace
}  // namespace narrowcast::testing
