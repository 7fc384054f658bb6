// A linear layer's three GEMMs under a recipe.
//
// X is tokens x inputs, W is outputs x inputs, and Y is tokens x outputs. Each GEMM rounds its
// operands from the wide tensors, never from another GEMM's rounded copy.
#pragma once

#include <cstdint>

#include "narrowcast/ops.h"
#include "train/recipe.h"

namespace narrowcast::train {

class Linear {
 public:
  // `use` numbers this use of this layer. The six operands round with the random streams from
  // 8 * use on, in the order of the recipe's fields. The recipe must outlive the object.
  Linear(const Recipe& recipe, uint64_t seed, uint64_t use, Stream stream = Stream())
      : recipe_(recipe), random_{seed, 8 * use}, stream_(std::move(stream)) {}

  // Y = X * W^T + bias + residual. The last two may be absent.
  void forward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y,
               const Tensor& residual = {}) const;
  // dX = dY * W
  void input_gradient(const Tensor& dy, const Tensor& weight, const Tensor& dx) const;
  // dW = dY^T * X, or dW += dY^T * X
  void weight_gradient(const Tensor& dy, const Tensor& x, const Tensor& dweight,
                       bool adds = false) const;

 private:
  Operand operand(const Tensor& values, const OperandRecipe& recipe, uint64_t number) const;
  Tensor transformed(const GemmRecipe& gemm, const Tensor& values, int summed_axis) const;

  const Recipe& recipe_;
  RandomBits random_;
  Stream stream_;
};

}  // namespace narrowcast::train
