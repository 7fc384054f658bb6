// What the CPU provider needs of an op. Functions may throw; plugin.cc turns that into a status.
#pragma once

#include <span>

#include "narrowcast/plugin.h"

namespace narrowcast::cpu {

// An op with one kernel and no plan. It runs under ExactArithmetic, on problem.parallelism threads.
struct PlainOp {
  int op;
  void (*run)(const nc_problem& problem);
};

std::span<const PlainOp> cast_ops();
std::span<const PlainOp> network_ops();

template <class Params>
const Params& params_of(const nc_problem& problem) {
  return *static_cast<const Params*>(problem.params);
}

}  // namespace narrowcast::cpu
