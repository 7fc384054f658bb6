// One choice of kernels for all the processes of a job.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tuning/kernel_cache.h"

namespace narrowcast::tuning {

// While it lives, tuned ops on this thread run the kernels that the leader picks. The others
// neither search nor read a store. All must meet the same problems in the same order.
class Agreement {
 public:
  using KernelPointer = std::shared_ptr<const runtime::Kernel>;
  // Gives every process the leader's text.
  using Broadcast = std::function<std::string(std::string)>;

  Agreement(bool is_leader, Broadcast broadcast);
  ~Agreement();
  Agreement(const Agreement&) = delete;
  Agreement& operator=(const Agreement&) = delete;

  // The latest on this thread, or null.
  static Agreement* current();

  // Only the leader calls `decide`. Throws Error if its choice cannot run here.
  KernelPointer kernel_for(const Fingerprint& fingerprint, const runtime::Call& call,
                           const std::function<KernelPointer()>& decide);

 private:
  bool is_leader_;
  Broadcast broadcast_;
  Agreement* outer_;
  // Never forgets, or the processes would ask at different times.
  std::map<std::vector<uint64_t>, KernelPointer> kernels_;
};

}  // namespace narrowcast::tuning
