#pragma once

#include "cpu/gemm/schedule.h"

namespace narrowcast::cpu {

uint64_t gemm_workspace_bytes(const nc_problem& problem, const Schedule& schedule);
void run_gemm(const nc_problem& problem, const Schedule& schedule, void* workspace);

}  // namespace narrowcast::cpu
