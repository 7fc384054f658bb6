#include "emulator/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace narrowcast::emulator {
namespace {

constexpr size_t kAlignment = 256;

// With a gap, which the address sanitizer watches.
size_t footprint(size_t bytes) { return (bytes + 2 * kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

void* DeviceMemory::allocate(size_t bytes) {
  if (bytes >= kBytes) return nullptr;
  if (base_ == nullptr) {
    void* region =
        mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (region == MAP_FAILED) return nullptr;
    base_ = static_cast<char*>(region);
  }
  // The first gap that fits, so freed memory is soon reused and an early free shows.
  size_t offset = 0;
  for (const auto& [start, size] : live_) {
    if (base_ + offset + footprint(bytes) <= start) break;
    offset = start - base_ + footprint(size);
  }
  if (offset + footprint(bytes) > kBytes) return nullptr;
  char* memory = base_ + offset;
  live_[memory] = bytes;
  used_ = std::max(used_, offset + footprint(bytes));
  const Open open(*this);
  ASAN_POISON_MEMORY_REGION(memory, footprint(bytes));
  ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
  std::memset(memory, 0xff, bytes);
  return memory;
}

bool DeviceMemory::release(void* memory) {
  const auto node = live_.extract(static_cast<char*>(memory));
  if (!node) return false;
  {
    const Open open(*this);
    std::memset(memory, 0xff, node.mapped());
    ASAN_POISON_MEMORY_REGION(memory, node.mapped());
  }
  // Opening takes time for each page that is in use, so large blocks go back to the system.
  constexpr size_t kLarge = 64 << 10;
  const size_t first = (node.key() - base_ + kLarge - 1) / kLarge * kLarge;
  const size_t end = (node.key() - base_ + node.mapped()) / kLarge * kLarge;
  if (first < end) madvise(base_ + first, end - first, MADV_DONTNEED);
  used_ = live_.empty() ? 0 : live_.rbegin()->first - base_ + footprint(live_.rbegin()->second);
  return true;
}

bool DeviceMemory::holds(const void* memory, size_t bytes) const {
  const auto* first = static_cast<const char*>(memory);
  auto next = live_.upper_bound(first);
  if (next == live_.begin() || !is_within(memory)) return false;
  const auto& [start, size] = *--next;
  return bytes <= size && static_cast<size_t>(first - start) <= size - bytes;
}

bool DeviceMemory::is_within(const void* address) const {
  return base_ != nullptr && !std::less<>()(address, base_) &&
         std::less<>()(address, base_ + kBytes);
}

void DeviceMemory::protect(int access) const {
  if (used_ > 0) mprotect(base_, used_, access);
}

DeviceMemory::Open::Open(DeviceMemory& memory) : memory_(memory) {
  if (memory_.openings_++ == 0) memory_.protect(PROT_READ | PROT_WRITE);
}

DeviceMemory::Open::~Open() {
  if (--memory_.openings_ == 0) memory_.protect(PROT_NONE);
}

}  // namespace narrowcast::emulator
