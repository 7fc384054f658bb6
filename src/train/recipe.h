// A recipe: how each operand of a linear layer's three GEMMs is rounded.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "narrowcast/format.h"

namespace narrowcast::train {

// The signs of a recipe's Hadamard transform, as ops::hadamard takes them. They are Transformer
// Engine's: + + + - + - - - - - - + - + - -.
inline constexpr uint32_t kHadamardSigns = 0xD7E8;

struct OperandRecipe {
  Format format;
  Rounding rounding = Rounding::nearest;
  bool operator==(const OperandRecipe&) const = default;
};

// One product A * B. Blocks and the transform run along the summed axis.
struct GemmRecipe {
  OperandRecipe a;
  OperandRecipe b;
  // Before rounding, and on both operands, so that it cancels in the product.
  bool hadamard = false;
  bool operator==(const GemmRecipe&) const = default;
};

// X is tokens x inputs, W is outputs x inputs, and dY is tokens x outputs.
struct Recipe {
  std::string name = "fp32";
  GemmRecipe forward;          // Y = X * W^T
  GemmRecipe input_gradient;   // dX = dY * W
  GemmRecipe weight_gradient;  // dW = dY^T * X
  bool operator==(const Recipe&) const = default;
};

std::vector<std::string_view> recipe_names();

// Takes a built-in name, the path of a YAML file, or YAML text. Throws InvalidArgument.
Recipe load_recipe(std::string_view source);

// `origin` starts each error message. Its stem names a recipe that gives no name of its own.
Recipe parse_recipe(std::string_view yaml, std::string_view origin = "recipe");

// Text that parse_recipe turns back into the same recipe.
std::string to_yaml(const Recipe& recipe);

}  // namespace narrowcast::train
