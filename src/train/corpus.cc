#include "train/corpus.h"

#include <algorithm>
#include <utility>

#include "formats/names.h"
#include "runtime/check.h"
#include "runtime/plugins.h"
#include "train/files.h"
#include "train/random.h"

namespace narrowcast::train {
namespace {

// Enough to compare recipes, at the cost of about ten steps of the default batch.
constexpr int64_t kMostHeldOutTokens = 32768;

}  // namespace

Corpus::Corpus(std::string text, std::string_view origin, BatchShape shape)
    : text_(std::move(text)), shape_(shape) {
  const int64_t window = shape.length + 1;
  if (size() / 2 < window) {
    runtime::refuse(
        "{} {}; it needs at least {} bytes, to train on one sequence of {} and hold out another",
        origin, text_.empty() ? "is empty" : fmt::format("is too short, at {} bytes", size()),
        2 * window, shape.length);
  }
  const int64_t held_out = std::max(size() / 10, window);
  training_size_ = size() - held_out;
  held_out_sequences_ =
      std::max<int64_t>(std::min(held_out - 1, kMostHeldOutTokens) / shape.length, 1);
}

Corpus Corpus::from_file(const std::string& path, BatchShape shape) {
  // A pipe's size is not known ahead, and a string that grows needs three times its bytes.
  const uint64_t room = runtime::state_of(Device()).info.memory_bytes / 4;
  return {read_file("the data file", path, room), "the data file " + formats::quote(path), shape};
}

Corpus Corpus::built_in(BatchShape shape) { return {built_in_text(), "the built-in text", shape}; }

Batch Corpus::training_batch(uint64_t seed, int64_t step) const {
  Random random(seed, Use::batches, step);
  Batch batch;
  for (int64_t i = 0; i < shape_.sequences; ++i) {
    append_sequence(static_cast<int64_t>(random.below(training_size_ - shape_.length)), batch);
  }
  return batch;
}

Batch Corpus::held_out_batch(int64_t first) const {
  const int64_t spacing = (size() - training_size_ - 1) / held_out_sequences_;
  Batch batch;
  for (int64_t i = first; i < first + shape_.sequences; ++i) {
    append_sequence(training_size_ + i % held_out_sequences_ * spacing, batch);
  }
  return batch;
}

void Corpus::append_sequence(int64_t start, Batch& batch) const {
  for (int64_t i = start; i < start + shape_.length; ++i) {
    batch.inputs.push_back(static_cast<unsigned char>(text_[i]));
    batch.targets.push_back(static_cast<unsigned char>(text_[i + 1]));
  }
}

}  // namespace narrowcast::train
