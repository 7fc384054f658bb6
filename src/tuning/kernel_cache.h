// The fast path: from the exact bytes of a problem to its prepared kernel.
#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "runtime/kernel.h"
#include "runtime/locks.h"

namespace narrowcast::tuning {

class Fingerprint {
 public:
  // Takes the op, the parallelism, and each tensor's type, shape and strides.
  explicit Fingerprint(const nc_problem& problem);

  void add(uint64_t word) { words_.at(size_++) = word; }
  void add(const nc_format& format) {
    static_assert(std::has_unique_object_representations_v<nc_format>);
    const size_t bytes = offsetof(nc_format, scales) + format.levels * sizeof(nc_scale);
    const size_t first = size_;
    size_ += bytes / sizeof(uint64_t);
    words_.at(size_ - 1) = 0;
    std::memcpy(&words_[first], &format, bytes);
  }

  std::span<const uint64_t> words() const { return {words_.data(), size_}; }
  uint64_t hash() const;

 private:
  std::array<uint64_t, 256> words_;
  uint32_t size_ =
      0;  // not of the words' type, so that it can stay in a register as they are added
};

// Holds a fixed number of kernels, and forgets those used least recently. Finding one allocates
// nothing.
class KernelCache {
 public:
  static constexpr size_t kSets = 512;
  static constexpr size_t kWays = 8;

  std::shared_ptr<const runtime::Kernel> find(const Fingerprint& fingerprint);
  void insert(const Fingerprint& fingerprint, std::shared_ptr<const runtime::Kernel> kernel);

 private:
  struct Entry {
    uint64_t hash = 0;
    uint64_t last_use = 0;
    std::vector<uint64_t> words;
    std::shared_ptr<const runtime::Kernel> kernel;
  };

  runtime::DataLock lock_;
  uint64_t uses_ = 0;
  std::array<std::array<Entry, kWays>, kSets> sets_;
};

}  // namespace narrowcast::tuning
