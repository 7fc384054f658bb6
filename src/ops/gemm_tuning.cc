#include "ops/gemm_tuning.h"

#include "runtime/plugins.h"
#include "tuning/observer.h"

namespace narrowcast::ops {

std::shared_ptr<const runtime::Kernel> choose_gemm_kernel(const runtime::Call& call) {
  const nc_problem problem = call.problem();
  for (const nc_provider* provider : runtime::providers_of(call.stream().device())) {
    for (const auto& candidate : runtime::list_candidates(*provider, problem)) {
      if (auto kernel = runtime::Kernel::prepare(candidate, problem)) {
        tuning::ChoiceObserver::notify(candidate);
        return kernel;
      }
    }
  }
  throw Error("gemm: no kernel takes this problem");
}

}  // namespace narrowcast::ops
