#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "narrowcast/error.h"

namespace narrowcast {
namespace runtime {
struct DeviceState;
struct Access;
}  // namespace runtime

class NARROWCAST_API Device {
 public:
  /// The CPU.
  Device();
  /// "cpu", "cuda:0" and the like.
  explicit Device(std::string_view name);

  std::string name() const;
  bool operator==(const Device&) const = default;

  /// The devices of every plug-in that loaded.
  static std::vector<Device> all();

 private:
  friend struct runtime::Access;
  explicit Device(runtime::DeviceState* state) : state_(state) {}
  runtime::DeviceState* state_;
};

/// A queue of work on one device. Copies refer to the same queue. The CPU works at once.
class NARROWCAST_API Stream {
 public:
  /// The device's default stream.
  explicit Stream(Device device = {}) : device_(device) {}
  static Stream create(Device device);
  /// Wraps a vendor's handle, which must outlive the tensors that are used on it.
  static Stream borrow(Device device, void* handle);

  Device device() const { return device_; }
  void* handle() const { return handle_.get(); }
  bool operator==(const Stream&) const = default;

  void synchronize() const;
  /// Later work on this stream starts after the work that `other` holds now.
  void wait(const Stream& other) const;

 private:
  Device device_;
  std::shared_ptr<void> handle_;
};

}  // namespace narrowcast
