#include "tuning/agreement.h"

#include <utility>

#include "runtime/check.h"
#include "tuning/candidates.h"
#include "tuning/observer.h"

namespace narrowcast::tuning {
namespace {

thread_local Agreement* latest_agreement = nullptr;

Agreement::KernelPointer leaders_kernel(const std::string& name, const runtime::Call& call) {
  std::string reason = "it is not offered";
  for (const runtime::Candidate& candidate : allowed_candidates(call, settings())) {
    if (name_of(candidate) != name) continue;
    if (auto kernel = runtime::Kernel::prepare(candidate, call.problem(), &reason)) return kernel;
  }
  throw Error(fmt::format(
      "{}: rank 0 chose {}, which cannot run here: {}. All ranks need the same kind of device, "
      "plug-ins and NARROWCAST_ variables",
      call.name(), name, reason));
}

}  // namespace

Agreement::Agreement(bool is_leader, Broadcast broadcast)
    : is_leader_(is_leader),
      broadcast_(std::move(broadcast)),
      outer_(std::exchange(latest_agreement, this)) {}

Agreement::~Agreement() { latest_agreement = outer_; }

Agreement* Agreement::current() { return latest_agreement; }

Agreement::KernelPointer Agreement::kernel_for(const Fingerprint& fingerprint,
                                               const runtime::Call& call,
                                               const std::function<KernelPointer()>& decide) {
  KernelPointer& kernel = kernels_[{fingerprint.words().begin(), fingerprint.words().end()}];
  if (kernel) return kernel;
  if (is_leader_) {
    kernel = decide();
    broadcast_(name_of(kernel->candidate()));
  } else {
    kernel = leaders_kernel(broadcast_({}), call);
  }
  return kernel;
}

}  // namespace narrowcast::tuning
