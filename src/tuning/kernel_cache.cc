#include "tuning/kernel_cache.h"

#include <algorithm>
#include <bit>

namespace narrowcast::tuning {
namespace {

uint64_t joined(int32_t high, int32_t low) {
  return uint64_t{static_cast<uint32_t>(high)} << 32 | static_cast<uint32_t>(low);
}

}  // namespace

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): clearing words_ would double a lookup.
Fingerprint::Fingerprint(const nc_problem& problem) {
  add(joined(problem.op, problem.parallelism));
  for (const nc_tensor& tensor : std::span(problem.tensors, problem.tensor_count)) {
    add(joined(tensor.dtype, tensor.rank));
    for (int axis = 0; axis < tensor.rank; ++axis) {
      add(tensor.shape[axis]);
      add(tensor.strides[axis]);
    }
  }
}

uint64_t Fingerprint::hash() const {
  constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
  // The multiplications do not wait for each other.
  uint64_t hash = 0;
  for (const uint64_t word : words()) hash = std::rotl(hash, 7) + word * kGolden;
  hash = (hash ^ hash >> 32) * kGolden;
  return hash ^ hash >> 32;
}

std::shared_ptr<const runtime::Kernel> KernelCache::find(const Fingerprint& fingerprint) {
  const uint64_t hash = fingerprint.hash();
  const std::lock_guard guard(lock_);
  for (Entry& entry : sets_[hash % kSets]) {
    if (entry.hash == hash && std::ranges::equal(entry.words, fingerprint.words())) {
      entry.last_use = ++uses_;
      return entry.kernel;
    }
  }
  return nullptr;
}

void KernelCache::insert(const Fingerprint& fingerprint,
                         std::shared_ptr<const runtime::Kernel> kernel) {
  const auto words = fingerprint.words();
  // It outlives the guard, so that the evicted kernel's provider is not called under the lock.
  Entry entry{fingerprint.hash(), 0, {words.begin(), words.end()}, std::move(kernel)};
  const std::lock_guard guard(lock_);
  entry.last_use = ++uses_;
  std::swap(entry, *std::ranges::min_element(sets_[entry.hash % kSets], {}, &Entry::last_use));
}

}  // namespace narrowcast::tuning
