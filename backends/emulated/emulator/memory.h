#pragma once

#include <cstddef>
#include <map>

namespace narrowcast::emulator {

// One device's memory. While it is closed, any access is a segmentation fault.
class DeviceMemory {
 public:
  static constexpr size_t kBytes = size_t{4} << 30;

  // Null if there is no room.
  void* allocate(size_t bytes);
  bool release(void* memory);
  // Whether the bytes lie in one live allocation.
  bool holds(const void* memory, size_t bytes) const;
  bool is_within(const void* address) const;

  class Open {
   public:
    explicit Open(DeviceMemory& memory);
    ~Open();
    Open(const Open&) = delete;
    Open& operator=(const Open&) = delete;

   private:
    DeviceMemory& memory_;
  };

 private:
  void protect(int access) const;

  char* base_ = nullptr;
  size_t used_ = 0;
  int openings_ = 0;
  std::map<const char*, size_t> live_;
};

}  // namespace narrowcast::emulator
