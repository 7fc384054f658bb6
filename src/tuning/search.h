// Racing the candidates of one problem.
#pragma once

#include <functional>
#include <limits>
#include <span>

#include "tuning/record.h"
#include "tuning/tunable.h"

namespace narrowcast::tuning {

// The race stops when its time is up. It starts once one candidate has been verified, and a
// challenger that is ahead at the end is still verified.
struct Effort {
  double seconds = 1;
  double runs = 6;  // a large problem may take this many times its default kernel's time instead
  double most_seconds = std::numeric_limits<double>::infinity();  // overrules both
  bool exhaustive = false;  // verify every candidate and time it in every round, without a budget
  // Told whose code is about to run, so that a crash or a hang can be laid at its door.
  std::function<void(const runtime::Candidate&)> before_step = {};
};

// The first candidate that proves right is the default, which only a gain beyond the noise
// replaces. The stream's events are the only clock. Throws Error if no candidate is right, and
// OutOfMemory if that may be for want of memory.
Outcome search(std::span<const runtime::Candidate> candidates, const nc_problem& problem,
               Trial& trial, const Stream& stream, const Effort& effort);

}  // namespace narrowcast::tuning
