// Every candidate of the built-in provider, run directly.
#include <gmock/gmock.h>

#include <set>

#include "gemm/problem.h"
#include "runtime/plugins.h"
#include "support/targets.h"

namespace narrowcast::testing {
namespace {

template <class Body>
void for_each_candidate(const nc_problem& problem, const Body& body) {
  const nc_provider& provider = *runtime::state_of(Device()).own_providers.at(0);
  const auto candidates = runtime::list_candidates(provider, problem);
  ASSERT_FALSE(candidates.empty());
  for (const runtime::Candidate& candidate : candidates) {
    SCOPED_TRACE(candidate.kernel);
    const auto kernel = runtime::Kernel::prepare(candidate, problem);
    ASSERT_NE(kernel, nullptr);
    body(*kernel);
  }
}

// Returns the families of kernels that ran.
std::set<std::string> check_candidates(Random& random, ProblemShape shape, bool exact) {
  const GemmProblem problem(random, shape, exact);
  SCOPED_TRACE(problem.text());
  const nc_problem description = problem.description(random.between(1, 2));
  std::set<std::string> families;
  for_each_candidate(description, [&](const runtime::Kernel& kernel) {
    problem.reset_output();
    kernel.run(description, Stream());
    EXPECT_TRUE(problem.check_output());
    families.insert(kernel.candidate().kernel.substr(0, 7));
  });
  return families;
}

ProblemShape ragged_shape(Random& random) {
  return {random.one_in(4) ? 3 : 1, random.between(1, random.one_of({4, 20, 60})),
          random.between(1, random.one_of({4, 70})),
          random.between(1, random.one_of({10, 70, 600}))};
}

TEST(GemmCandidates, MatchFp64OnRaggedShapes) {
  for_each_vector_target([] {
    Random random(1);
    std::set<std::string> families;
    for (int i = 0; i < 160 && !HasFailure(); ++i) {
      families.merge(check_candidates(random, ragged_shape(random), i % 2 == 0));
    }
    for (const char* family : {"share_a", "share_b", "tiles", "dot", "stream"}) {
      EXPECT_THAT(families, ::testing::Contains(::testing::StartsWith(family)));
    }
  });
}

// Each side in turn is longer than any block, panel or span of K.
TEST(GemmCandidates, CrossEveryBlockBoundary) {
  Random random(2);
  for (const ProblemShape shape : std::initializer_list<ProblemShape>{{1, 4201, 9, 20},
                                                                      {1, 9, 4201, 20},
                                                                      {1, 3, 13, 8300},
                                                                      {2, 203, 250, 270},
                                                                      {1, 1500, 5, 800}}) {
    for (int i = 0; i < 3; ++i) check_candidates(random, shape, true);
  }
}

TEST(GemmCandidates, GiveTheAddendsWhenKIsZero) {
  Random random(3);
  for (int i = 0; i < 20; ++i) check_candidates(random, {2, 5, 19, 0}, true);
}

TEST(GemmCandidates, InCanonicalOrderGiveTheSameBitsOnAnyThreadCount) {
  Random random(4);
  for (int i = 0; i < 8; ++i) {
    const GemmProblem problem(random, {1, random.one_of({7, 53}), 101, 700}, false);
    SCOPED_TRACE(problem.text());
    std::set<std::vector<double>> results;
    for (const int threads : {1, 2, 3}) {
      const nc_problem description = problem.description(threads);
      for_each_candidate(description, [&](const runtime::Kernel& kernel) {
        if ((kernel.plan().flags & NC_CANONICAL_ORDER) == 0) return;
        problem.reset_output();
        kernel.run(description, Stream());
        results.insert(problem.output());
      });
    }
    EXPECT_EQ(results.size(), 1);
  }
}

TEST(GemmCandidates, NeedOnlyPanelsAsWorkingMemory) {
  // Preparing reads no data, so operands of 4 GiB each need none.
  float nothing = 0;
  const Tensor huge = Tensor::view(&nothing, DType::fp32, {1, 32768, 32768});
  const Format format("mxfp8");
  const nc_gemm_params params = {sizeof params,
                                 0,
                                 1,
                                 0,
                                 {&format.description(), 0, 2, 0, 0, 0},
                                 {&format.description(), 0, 1, 0, 0, 0}};
  runtime::Call call("gemm", NC_OP_GEMM, &params, Stream());
  for (int slot = 0; slot < NC_GEMM_D; ++slot) {
    call.input("operand", slot == NC_GEMM_A || slot == NC_GEMM_B ? huge : Tensor());
  }
  nc_problem problem = call.output("D", huge).problem();
  problem.parallelism = 2;
  for_each_candidate(problem, [](const runtime::Kernel& kernel) {
    EXPECT_LT(kernel.plan().workspace_bytes, 32 << 20);
  });
}

}  // namespace
}  // namespace narrowcast::testing
