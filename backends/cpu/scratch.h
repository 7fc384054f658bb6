#pragma once

#include <hwy/aligned_allocator.h>

#include <cstdint>
#include <new>

namespace narrowcast::cpu {

// Aligned working memory that only grows. Its contents do not survive growth.
template <class T>
class Scratch {
 public:
  // Vector loops may run this many elements past the count that was asked for.
  static constexpr int64_t kSlack = 256;

  T* get(int64_t count) {
    if (count > capacity_ || !memory_) {
      memory_ = hwy::AllocateAligned<T>(count + kSlack);
      if (!memory_) throw std::bad_alloc();
      capacity_ = count;
    }
    return memory_.get();
  }

 private:
  hwy::AlignedFreeUniquePtr<T[]> memory_;  // NOLINT(modernize-avoid-c-arrays): Highway's type
  int64_t capacity_ = 0;
};

}  // namespace narrowcast::cpu
