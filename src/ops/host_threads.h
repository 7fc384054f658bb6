// The references run on the host, whichever device they check.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/plugins.h"

namespace narrowcast::ops {

// Calls `body(begin, end)`, which must not throw, on ranges of `count` items of `size` elements.
template <class Body>
void share_on_host(int64_t count, int64_t size, const Body& body) {
  constexpr int64_t kElementsPerRange = 1 << 16;
  const int64_t grain = std::max<int64_t>(1, kElementsPerRange / std::max<int64_t>(size, 1));
  // The CPU's own count, which is 1 in a forked child.
  const int threads = count > grain ? runtime::state_of(Device()).table.parallelism(0) : 1;
  if (threads == 1) return body(0, count);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t begin = 0; begin < count; begin += grain)
    body(begin, std::min(count, begin + grain));
}

}  // namespace narrowcast::ops
