// One training run: batches, gradients, clipping and AdamW.
#pragma once

#include <cstdint>
#include <string_view>

#include "train/corpus.h"
#include "train/transformer.h"

namespace narrowcast::train {

struct Settings {
  ModelConfig model;
  BatchShape batch;
  int64_t steps = 0;
  double learning_rate = 0;  // at its peak
  uint64_t seed = 0;
  Device device;
};

// The built-in model `name`, for sequences of `length`, with its learning rate.
Settings built_in_model(std::string_view name, int64_t length);

// Throws InvalidArgument for a value out of range, or a run that the device's memory cannot hold.
void validate(const Settings& settings);

// Rises for a tenth of the steps, then falls along a cosine to a tenth of its peak.
double learning_rate_at(const Settings& settings, int64_t step);

// The loss is NaN or infinite. The message names the step.
class Diverged : public Error {
 public:
  using Error::Error;
};

class Trainer {
 public:
  // The corpus, made for settings.batch, must outlive the trainer.
  Trainer(const Settings& settings, const Recipe& recipe, const Corpus& corpus);

  // Takes the next step, and returns the loss before its update. Throws Diverged.
  double step();
  // The mean loss on the held-out text, with the recipe's forward pass. Throws Diverged.
  double held_out_loss();

  const Parameters& weights() const { return weights_; }

 private:
  void update();

  Settings settings_;
  const Corpus& corpus_;
  Stream stream_;
  Transformer model_;
  Parameters weights_;
  Parameters gradients_;
  Tensor mean_;
  Tensor variance_;
  Tensor gradient_norm_;
  int64_t step_ = 0;
};

}  // namespace narrowcast::train
