// The built-in back end's side of plugin.h.
#include <cstdio>
#include <new>

#include "cpu/device.h"
#include "cpu/gemm/gemm.h"
#include "cpu/op.h"
#include "cpu/threads.h"
#include "formats/groups.h"

namespace narrowcast::cpu {
namespace {

nc_status fail(nc_status status, const char* reason, nc_error* error) {
  std::snprintf(error->message, NC_TEXT_SIZE, "%s", reason);
  return status;
}

// No exception crosses the C boundary.
template <class Work>
nc_status guarded(nc_error* error, const Work& work) noexcept {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return fail(NC_OUT_OF_MEMORY, "out of memory", error);
  } catch (const std::exception& failure) {
    return fail(NC_FAILED, failure.what(), error);
  }
}

const PlainOp* find_plain(int op) {
  for (const auto ops : {cast_ops(), network_ops()}) {
    for (const PlainOp& entry : ops) {
      if (entry.op == op) return &entry;
    }
  }
  return nullptr;
}

bool is_gemm(const nc_problem& problem) {
  return problem.op == NC_OP_GEMM || formats::is_grouped(problem.op);
}

uint32_t flags_of(const Schedule& schedule) {
  return schedule.is_canonical() ? NC_CANONICAL_ORDER : 0;
}

nc_status list(void* /*self*/, const nc_problem* problem, void (*offer)(void*, const nc_candidate*),
               void* context, nc_error* error) {
  return guarded(error, [&]() -> nc_status {
    const auto add = [&](const std::string& kernel, uint32_t flags) {
      const nc_candidate candidate = {sizeof candidate, flags, kernel.c_str()};
      offer(context, &candidate);
    };
    if (is_gemm(*problem)) {
      for (const Schedule& schedule : schedules_for(*problem))
        add(schedule.name(), flags_of(schedule));
    } else if (find_plain(problem->op) != nullptr) {
      add("vector", NC_CANONICAL_ORDER);
    }
    return NC_OK;
  });
}

nc_status prepare(void* /*self*/, const nc_problem* problem, const char* kernel, nc_plan* plan,
                  nc_error* error) {
  if (!is_gemm(*problem)) {
    plan->flags = NC_CANONICAL_ORDER;
    return find_plain(problem->op) != nullptr ? NC_OK : fail(NC_UNSUPPORTED, "unknown op", error);
  }
  return guarded(error, [&]() -> nc_status {
    for (const Schedule& schedule : schedules_for(*problem)) {
      if (kernel != nullptr && schedule.name() != kernel) continue;
      plan->flags = flags_of(schedule);
      plan->workspace_bytes = gemm_workspace_bytes(*problem, schedule);
      plan->state = new Schedule(schedule);
      return NC_OK;
    }
    return fail(NC_UNSUPPORTED, "no kernel of that name takes this shape and layout", error);
  });
}

nc_status run(void* /*self*/, const nc_plan* plan, const nc_problem* problem, nc_stream /*stream*/,
              void* workspace, nc_error* error) {
  return guarded(error, [&]() -> nc_status {
    const ExactArithmetic exact;
    if (is_gemm(*problem)) {
      run_gemm(*problem, *static_cast<const Schedule*>(plan->state), workspace);
    } else {
      find_plain(problem->op)->run(*problem);
    }
    return NC_OK;
  });
}

void release(void* /*self*/, nc_plan* plan) { delete static_cast<Schedule*>(plan->state); }

constexpr nc_provider kProvider = {sizeof(nc_provider),
                                   "narrowcast",
                                   NARROWCAST_VERSION,
                                   "cpu",
                                   nullptr,
                                   list,
                                   prepare,
                                   run,
                                   release};
constexpr const nc_provider* kProviders = &kProvider;
constexpr nc_plugin kPlugin = {sizeof(nc_plugin), NC_ABI_VERSION, "cpu",
                               &kDeviceTable,     &kProviders,    1};

}  // namespace
}  // namespace narrowcast::cpu

extern "C" const nc_plugin* narrowcast_cpu_plugin() { return &narrowcast::cpu::kPlugin; }
