// A text as byte tokens. The last tenth is held out of training.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "train/transformer.h"

namespace narrowcast::train {

class Corpus {
 public:
  // Throws InvalidArgument, starting with `origin`, unless each part holds a sequence.
  Corpus(std::string text, std::string_view origin, BatchShape shape);
  static Corpus from_file(const std::string& path, BatchShape shape);
  static Corpus built_in(BatchShape shape);

  int64_t size() const { return std::ssize(text_); }

  // Sequences from random places. The same seed and step give the same batch.
  Batch training_batch(uint64_t seed, int64_t step) const;

  // These do not overlap, and are spread evenly over the held-out part.
  int64_t held_out_sequences() const { return held_out_sequences_; }
  // Held-out sequences from `first` on, going round again where they run out.
  Batch held_out_batch(int64_t first) const;

 private:
  void append_sequence(int64_t start, Batch& batch) const;

  std::string text_;
  BatchShape shape_;
  int64_t training_size_ = 0;
  int64_t held_out_sequences_ = 0;
};

// A few hundred kilobytes of prose from a small grammar, the same every time.
std::string built_in_text();

}  // namespace narrowcast::train
