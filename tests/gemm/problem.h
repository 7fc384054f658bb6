// A seeded GEMM problem with its fp64 answer.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "narrowcast/ops.h"
#include "runtime/kernel.h"
#include "support/random.h"

namespace narrowcast::testing {

// A batch of matrices in a random layout, with guard bytes around and between its rows.
class GuardedMatrices {
 public:
  GuardedMatrices(Random& random, int64_t batch, int64_t rows, int64_t cols, DType dtype);

  const Tensor& tensor() const { return tensor_; }
  double get(int64_t batch, int64_t row, int64_t col) const;
  // Rounds to the tensor's type.
  void set(int64_t batch, int64_t row, int64_t col, double value) const;
  // Overwrites the elements with the guard byte, and says whether all the memory then holds it.
  bool wipe_and_check_guards() const;

 private:
  int64_t offset(int64_t batch, int64_t row, int64_t col) const;
  Tensor memory_;
  Tensor tensor_;
};

struct ProblemShape {
  int64_t batch, m, n, k;
  const char* a_format = nullptr;  // random if none
  const char* b_format = nullptr;
};

class GemmProblem {
 public:
  // With `exact`, values are small integers under power-of-two scales, so every sum is exact.
  GemmProblem(Random& random, ProblemShape shape, bool exact);

  // For providers, on a given number of threads.
  nc_problem description(int threads) const;
  void run_public() const;
  void reset_output() const;
  std::vector<double> output() const;
  // Spoils the output.
  ::testing::AssertionResult check_output() const;
  std::string text() const;

 private:
  struct Side {
    Side(Random& random, int64_t batch, int64_t rows, int64_t cols, int k_axis, bool exact,
         const char* given_format);
    Operand operand() const;
    void add_to(runtime::Call& call) const;

    GuardedMatrices values;
    Format format;
    nc_cast cast;
    std::optional<Encoded> encoded;
    std::vector<float> rounded;  // row-major
  };

  template <class Body>
  void for_each_output(const Body& body) const;
  void compute_answer();

  ProblemShape shape_;
  bool exact_;
  Side a_;
  Side b_;
  GuardedMatrices d_;
  std::optional<GuardedMatrices> separate_c_;
  std::vector<float> c_values_;
  std::vector<float> bias_;
  GemmOptions options_;
  nc_gemm_params params_;
  runtime::Call call_;
  std::vector<double> answer_;
  std::vector<double> tolerance_;
};

}  // namespace narrowcast::testing
