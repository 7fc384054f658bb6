// The libraries as guests in someone else's process.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <filesystem>
#include <thread>

#include "providers/candidates.h"

namespace narrowcast::testing {
namespace {

using ::testing::Each;
using ::testing::ExitedWithCode;

// Large enough for the libraries to use threads.
struct Uniform {
  static constexpr int64_t kSize = 192;
  static Tensor view(std::vector<float>& x) {
    return Tensor::view(x.data(), DType::fp32, {1, kSize, kSize});
  }

  std::vector<float> a = std::vector<float>(kSize * kSize, 2);
  std::vector<float> b = std::vector<float>(kSize * kSize, 3);
  std::vector<float> d = std::vector<float>(kSize * kSize);
  GemmCall call = {NC_OP_GEMM, {view(a), view(b), view(d)}};

  bool is_right_after(const runtime::Kernel& kernel, int threads) {
    std::ranges::fill(d, -1);
    kernel.run(call.problem(threads), Stream());
    return std::ranges::count(d, 6 * kSize) == kSize * kSize;
  }
};

// On x86-64, fegetround reads only the x87 unit's mode.
bool rounds_up() {
  static volatile float tiny = 0x1p-30F;
  return 1 + tiny > 1;
}

class Process : public LibraryTest {};

TEST_P(Process, VersionNamesTheLibrarysRelease) {
  EXPECT_THAT(provider_->version,
              ::testing::MatchesRegex(NARROWCAST_VERSION "\\+[0-9]+\\.[0-9]+\\.[0-9]+.*-.+"));
}

TEST_P(Process, KeepsItsOpenMpSettings) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(5);
  omp_set_dynamic(1);
  Uniform x;
  for (const int threads : {1, 2, 3}) {
    for_each_candidate(x.call.problem(threads), [&](const runtime::Kernel& kernel) {
      EXPECT_TRUE(x.is_right_after(kernel, threads));
      EXPECT_EQ(omp_get_max_threads(), 5);
      EXPECT_NE(omp_get_dynamic(), 0);
    });
  }
  omp_set_dynamic(0);
  omp_set_num_threads(before);
}

TEST_P(Process, RoundingModeChangesNoThreadsResult) {
  // Each sum is 1 + 2^-30, which is 1 unless it is rounded up.
  Uniform x;
  std::ranges::fill(x.a, 0);
  std::ranges::fill(x.b, 1);
  for (int64_t row = 0; row < Uniform::kSize; ++row) {
    x.a[row * Uniform::kSize] = 1;
    x.a[row * Uniform::kSize + 1] = 0x1p-30F;
  }
  for_each_candidate(x.call.problem(2), [&](const runtime::Kernel& kernel) {
#pragma omp parallel num_threads(2)
    std::fesetround(FE_UPWARD);
    kernel.run(x.call.problem(2), Stream());
#pragma omp parallel num_threads(2)
    {
      EXPECT_TRUE(rounds_up()) << "the caller's mode was not put back";
      std::fesetround(FE_TONEAREST);
    }
    EXPECT_THAT(x.d, Each(1));
  });
}

TEST_P(Process, ThreadsShareOnePlan) {
  const Uniform shape;
  for_each_candidate(shape.call.problem(2), [](const runtime::Kernel& kernel) {
    const auto work = [&] {
      Uniform x;
      for (int i = 0; i < 4; ++i) EXPECT_TRUE(x.is_right_after(kernel, 2));
    };
    const std::jthread other(work);
    work();
  });
}

TEST_P(Process, ForkedChildComputesOnOneThread) {
  Uniform x;
  for_each_candidate(x.call.problem(2), [&](const runtime::Kernel& kernel) {
    ASSERT_TRUE(x.is_right_after(kernel, 2));
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      omp_set_num_threads(2);
      const auto alone = runtime::Kernel::prepare(kernel.candidate(), x.call.problem(1));
      _exit(x.is_right_after(*alone, 1) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  });
}

// These start a fresh process, in which nothing is loaded yet.
class FreshProcess : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    if (!std::filesystem::exists(plugin())) GTEST_SKIP() << "the build found no " << GetParam();
  }
  static std::string plugin() { return std::string(PROVIDER_FOLDER "/") + GetParam() + ".so"; }

  // Prints why the plug-in did not load, or whether its products are right.
  [[noreturn]] static void load_beside(const char* other, const std::string& path) {
    if (other != nullptr && dlopen(other, RTLD_NOW | RTLD_GLOBAL) == nullptr) _exit(2);
    std::string verdict = runtime::load_plugin_file(path).problem;
    if (verdict.empty()) {
      Uniform x;
      for (const nc_provider* provider : runtime::providers_of(Device())) {
        if (std::string(provider->name) != GetParam()) continue;
        for (const auto& candidate : runtime::list_candidates(*provider, x.call.problem(1))) {
          const auto kernel = runtime::Kernel::prepare(candidate, x.call.problem(1));
          verdict += x.is_right_after(*kernel, 1) ? "right " : "wrong ";
        }
      }
    }
    std::fputs(verdict.c_str(), stderr);
    _exit(0);
  }
};

TEST_P(FreshProcess, CallsPassOverAnotherLibrarysFunctionsOfTheSameName) {
  EXPECT_EXIT(load_beside(NAMESAKE_LIBRARY, plugin()), ExitedWithCode(0), "^(right )+$");
}

TEST_P(FreshProcess, RefusesToMixWithAGlobalCopy) {
  EXPECT_EXIT(load_beside(COPY_LIBRARY, plugin()), ExitedWithCode(0),
              "copy_library.so exports another copy to the whole process");
}

#ifdef PTHREAD_OPENBLAS_PLUGIN
TEST(OpenBlas, MustBeTheOpenMpBuild) {
  EXPECT_THAT(runtime::load_plugin_file(PTHREAD_OPENBLAS_PLUGIN).problem,
              ::testing::HasSubstr("'OpenBLAS 0.3.0 mock' is not the OpenMP build"));
}
#endif

const auto kLibraries = ::testing::Values("openblas", "onednn");
const auto kName = [](const auto& test) { return std::string(test.param); };
INSTANTIATE_TEST_SUITE_P(Library, Process, kLibraries, kName);
INSTANTIATE_TEST_SUITE_P(Library, FreshProcess, kLibraries, kName);

}  // namespace
}  // namespace narrowcast::testing
