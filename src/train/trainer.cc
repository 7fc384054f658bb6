#include "train/trainer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "formats/names.h"
#include "ops/network.h"
#include "runtime/check.h"
#include "runtime/plugins.h"

namespace narrowcast::train {
namespace {

using runtime::refuse;

constexpr float kWeightDecay = 0.1F;
constexpr int64_t kMostSteps = std::numeric_limits<int32_t>::max();
constexpr int64_t kMostTokens = int64_t{1} << 56;
// Held-out passes are numbered after every possible step, so that they share no random bits.
constexpr uint64_t kFirstHeldOutPass = uint64_t{kMostSteps} + 1;

const Settings& validated(const Settings& settings) {
  validate(settings);
  return settings;
}

void require_memory(const Settings& settings) {
  // Weights, gradients and AdamW's two moments.
  const double parameters = 4 * sizeof(float) * Parameters::count(settings.model);
  const double activations = Transformer::bytes(settings.model, settings.batch);
  const auto memory = static_cast<double>(runtime::state_of(settings.device).info.memory_bytes);
  if (parameters + activations <= memory) return;
  refuse(
      "the model needs {} of memory ({} for parameters, and {} for a batch of {} sequences of {}), "
      "but {} has {}; use a smaller model, batch or sequence length",
      runtime::bytes_text(parameters + activations), runtime::bytes_text(parameters),
      runtime::bytes_text(activations), settings.batch.sequences, settings.batch.length,
      settings.device.name(), runtime::bytes_text(memory));
}

}  // namespace

Settings built_in_model(std::string_view name, int64_t length) {
  constexpr auto kNames = std::to_array<std::string_view>({"tiny", "gpt2"});
  Settings settings;
  settings.batch.length = length;
  if (formats::index_of_name("model", name, kNames) == 0) {
    settings.model = {
        .layers = 4, .width = 128, .heads = 4, .vocabulary = 256, .positions = length};
    settings.learning_rate = 2e-3;
  } else {
    settings.model = {
        .layers = 12, .width = 768, .heads = 12, .vocabulary = 50257, .positions = 1024};
    settings.learning_rate = 6e-4;
  }
  return settings;
}

void validate(const Settings& settings) {
  const auto [sequences, length] = settings.batch;
  if (settings.steps < 1 || settings.steps > kMostSteps) {
    refuse("the number of steps is {}; it must be from 1 to {}", settings.steps, kMostSteps);
  }
  if (sequences < 1) refuse("the batch has {} sequences; it must have at least 1", sequences);
  if (length < 1) refuse("the sequence length is {}; it must be at least 1", length);
  if (length > settings.model.positions) {
    refuse("the sequence length is {}; it must be at most {}, the model's positions", length,
           settings.model.positions);
  }
  if (sequences > kMostTokens / length) {
    refuse("a batch of {} sequences of {} overflows; it may hold at most 2^56 tokens", sequences,
           length);
  }
  if (!(settings.learning_rate >= 0 &&
        settings.learning_rate <= std::numeric_limits<float>::max())) {
    refuse("the learning rate is {}; it must be at least 0, and finite in fp32",
           settings.learning_rate);
  }
  require_memory(settings);
}

double learning_rate_at(const Settings& settings, int64_t step) {
  constexpr double kFloor = 0.1;
  const int64_t warm_up = std::max<int64_t>(settings.steps / 10, 1);
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (step <= warm_up) return settings.learning_rate * ratio(step, warm_up);
  const double done = std::min(ratio(step - warm_up, settings.steps - warm_up), 1.0);
  const double cosine = (1 + std::cos(std::numbers::pi * done)) / 2;
  return settings.learning_rate * (kFloor + (1 - kFloor) * cosine);
}

Trainer::Trainer(const Settings& settings, const Recipe& recipe, const Corpus& corpus)
    : settings_(validated(settings)),
      corpus_(corpus),
      stream_(settings.device),
      model_(settings.model, settings.batch, recipe, settings.seed, stream_),
      weights_(settings.model, stream_),
      gradients_(settings.model, stream_),
      mean_(Tensor::zeros(weights_.flat().shape(), DType::fp32, stream_)),
      variance_(Tensor::zeros(weights_.flat().shape(), DType::fp32, stream_)),
      gradient_norm_(Tensor::empty({1}, DType::fp32, stream_)) {
  weights_.randomize(settings.seed, stream_);
}

double Trainer::step() {
  ++step_;
  const std::vector<float> losses = model_.losses_and_gradients(
      weights_, corpus_.training_batch(settings_.seed, step_), step_, gradients_);
  const double loss =
      std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
  if (!std::isfinite(loss)) {
    throw Diverged(
        fmt::format("the loss is {} at step {}", std::isnan(loss) ? "NaN" : "infinite", step_));
  }
  update();
  stream_.synchronize();  // so that a caller who times the step times all of it
  return loss;
}

void Trainer::update() {
  ops::norm(gradients_.flat(), gradient_norm_, stream_);
  const auto update_range = [&](int64_t begin, int64_t end, float weight_decay) {
    const auto part = [&](const Tensor& flat) { return flat.slice(0, begin, end); };
    ops::adamw(part(gradients_.flat()), gradient_norm_, part(weights_.flat()), part(mean_),
               part(variance_),
               {.step = static_cast<int>(step_),
                .learning_rate = static_cast<float>(learning_rate_at(settings_, step_)),
                .weight_decay = weight_decay},
               stream_);
  };
  update_range(0, weights_.matrix_count(), kWeightDecay);
  update_range(weights_.matrix_count(), weights_.flat().count(), 0);
}

double Trainer::held_out_loss() {
  const auto [batch, length] = settings_.batch;
  const int64_t sequences = corpus_.held_out_sequences();
  double sum = 0;
  for (int64_t first = 0; first < sequences; first += batch) {
    const std::vector<float> losses =
        model_.losses(weights_, corpus_.held_out_batch(first), kFirstHeldOutPass + first);
    // The last batch is filled up with repeats, which do not count.
    const int64_t fresh = std::min(batch, sequences - first) * length;
    sum = std::accumulate(losses.begin(), losses.begin() + fresh, sum);
  }
  if (!std::isfinite(sum)) {
    throw Diverged(fmt::format("the held-out loss is {} after step {}",
                               std::isnan(sum) ? "NaN" : "infinite", step_));
  }
  return sum / static_cast<double>(sequences * length);
}

}  // namespace narrowcast::train
