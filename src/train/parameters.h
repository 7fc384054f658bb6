// A model's sizes, and its parameters as views of one flat buffer.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "narrowcast/tensor.h"

namespace narrowcast::train {

struct ModelConfig {
  int64_t layers = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t vocabulary = 0;
  int64_t positions = 0;
  float norm_epsilon = 1e-5F;

  int64_t hidden_width() const { return 4 * width; }
};

// A linear layer's outputs x inputs matrix or a norm's gain, with its bias.
struct Affine {
  Tensor weight;
  Tensor bias;
};

struct BlockParameters {
  Affine attention_norm;
  Affine qkv;
  Affine attention_out;
  Affine mlp_norm;
  Affine mlp_in;
  Affine mlp_out;
};

// The weights of a model, or their gradients.
class Parameters {
 public:
  enum class Kind { matrix, residual_matrix, gain, bias };
  struct Named {
    std::string name;  // as in a GPT-2 checkpoint
    Kind kind;
    Tensor values;
  };

  // All zero.
  Parameters(const ModelConfig& config, const Stream& stream);
  // A double, so that no size overflows it.
  static double count(const ModelConfig& config);

  // GPT-2's initial values.
  void randomize(uint64_t seed, const Stream& stream) const;

  const Tensor& flat() const { return flat_; }
  // The matrices come first in `flat`, and are this many elements. Only they decay.
  int64_t matrix_count() const { return matrix_count_; }
  const std::vector<Named>& named() const { return named_; }

  const Tensor& tokens() const { return tokens_; }  // the head's matrix too
  const Tensor& positions() const { return positions_; }
  const BlockParameters& block(int64_t layer) const { return blocks_.at(layer); }
  const Affine& final_norm() const { return final_norm_; }

 private:
  Parameters() = default;
  template <class Visit>
  void for_each(const ModelConfig& config, const Visit& visit);

  Tensor flat_;
  int64_t matrix_count_ = 0;
  std::vector<Named> named_;
  Tensor tokens_;
  Tensor positions_;
  std::vector<BlockParameters> blocks_;
  Affine final_norm_;
};

}  // namespace narrowcast::train
