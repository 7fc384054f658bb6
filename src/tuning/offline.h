// Tuning a bucket on request, for a process that leaves the store to another.
#pragma once

#include <map>

#include "tuning/search.h"

namespace narrowcast::tuning {

struct Commission {
  Effort effort = {};
  std::string restriction = {};                    // as in a key
  std::optional<Outcome> earlier = {};             // a search to go on with
  std::map<std::string, std::string> barred = {};  // "provider/kernel", and why it must not run
};

// Races on the first of a bucket's calls. Any other that the winner declines gets the further
// record that `choose` will look for.
std::vector<Record> tune_bucket(const Tunable& op, std::span<const runtime::Call> calls,
                                const Commission& commission);

}  // namespace narrowcast::tuning
