#pragma once

#include <gtest/gtest.h>

#include <set>
#include <string>

#include "narrowcast/format.h"
#include "runtime/kernel.h"
#include "runtime/plugins.h"

namespace narrowcast::testing {

// Runs once for each library, given by its provider's name.
class LibraryTest : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (std::string(BUILT_PROVIDERS).find(GetParam()) == std::string::npos) {
      GTEST_SKIP() << "the build found no " << GetParam();
    }
    for (const nc_provider* provider : runtime::providers_of(Device())) {
      if (std::string(provider->name) == GetParam()) provider_ = provider;
    }
    std::string problems;
    for (const auto& file : runtime::plugin_files()) problems += file.problem + '\n';
    ASSERT_NE(provider_, nullptr) << problems;
  }

  template <class Body>
  void for_each_candidate(const nc_problem& problem, const Body& body) {
    const auto candidates = runtime::list_candidates(*provider_, problem);
    ASSERT_FALSE(candidates.empty());
    for (const runtime::Candidate& candidate : candidates) {
      SCOPED_TRACE(candidate.kernel);
      std::string reason;
      const auto kernel = runtime::Kernel::prepare(candidate, problem, &reason);
      ASSERT_NE(kernel, nullptr) << reason;
      EXPECT_EQ((candidate.flags | kernel->plan().flags) & NC_CANONICAL_ORDER, 0);
      seen_.insert(candidate.kernel);
      body(*kernel);
    }
  }

  const nc_provider* provider_ = nullptr;
  std::set<std::string> seen_;
};

// A call on tensors of rank 3, with blocks along K.
class GemmCall {
 public:
  struct Tensors {
    Tensor a, b, d;
    Tensor offsets = {};
    Tensor c = {};
  };

  GemmCall(int op, const Tensors& t, const Format& format = {})
      : format_(format), call_("gemm", op, &params_, Stream()) {
    params_.a = {&format_.description(), NC_ROUND_NEAREST, 2, 0, 0, 0};
    params_.b = {&format_.description(), NC_ROUND_NEAREST, 1, 0, 1, 0};
    call_.input("A", t.a).input("A", {}).input("A", {});
    call_.input("B", t.b).input("B", {}).input("B", {});
    call_.input("C", t.c).input("offsets", t.offsets).output("D", t.d);
  }
  GemmCall(const GemmCall&) = delete;
  GemmCall& operator=(const GemmCall&) = delete;

  nc_gemm_params& params() { return params_; }
  nc_problem problem(int threads) const {
    nc_problem problem = call_.problem();
    problem.parallelism = threads;
    return problem;
  }

 private:
  Format format_;
  nc_gemm_params params_ = {sizeof params_, 0, 1, 0, {}, {}};
  runtime::Call call_;
};

}  // namespace narrowcast::testing
