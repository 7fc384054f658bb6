// Device memory for trials.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "narrowcast/device.h"
#include "narrowcast/plugin.h"

namespace narrowcast::tuning {

// A tensor with the strides of a given one, between two guards, on any device. It bypasses the
// allocator's cache, so the device has the memory back when the search ends.
class Scratch {
 public:
  // An absent tensor.
  Scratch() = default;
  // `bits` is the width of an element. Every byte on the host starts as `fill`.
  Scratch(const nc_tensor& layout, int bits, uint8_t fill, const Stream& stream);
  static double bytes_needed(const nc_tensor& layout, int bits);

  // The same bytes at another address.
  Scratch clone() const;

  const nc_tensor& on_host() const { return on_host_; }
  const nc_tensor& on_device() const { return on_device_; }
  // On the host: everything, and the guards alone.
  std::span<uint8_t> bytes() const { return bytes_; }
  std::span<uint8_t> front_guard() const { return bytes_.first(front_); }
  std::span<uint8_t> back_guard() const { return bytes_.last(back_); }

  // Both return when the stream is idle. They copy nothing where the host can reach the device.
  void upload() const;
  void download() const;

 private:
  void copy(void* to, const void* from, int direction) const;

  Stream stream_;
  std::shared_ptr<void> memory_;
  std::unique_ptr<std::vector<uint8_t>> mirror_;
  std::span<uint8_t> bytes_;
  int bits_ = 0;
  size_t front_ = 0;
  size_t back_ = 0;
  nc_tensor on_host_{};
  nc_tensor on_device_{};
};

}  // namespace narrowcast::tuning
