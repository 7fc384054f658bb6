// What the program that started this process says about it.
#pragma once

#include "workers/cpus.h"
#include "workers/environment.h"

namespace narrowcast::workers {

// This process among those that divide something.
struct Seat {
  int index = 0;
  std::optional<int> count = 1;  // none if the launcher does not say
};

struct Launch {
  Seat on_host = {};
  Seat on_cpus = {};       // among the workers that have this affinity mask
  bool owns_gpus = false;  // the launcher gave this worker a mask of its own
};

// From the innermost launcher whose workers have not divided their CPUs yet.
Launch current_launch(const Cpus& cpus);
// Tells the children of a pinned process that the present launchers have had their turn.
Variables mark_launchers_used();

// How many ranks an MPI launcher started; 1 without one.
int launched_ranks();
// Whether a variable would make a child take itself for a rank.
bool is_rank_variable(std::string_view name);

}  // namespace narrowcast::workers
