#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <functional>
#include <vector>

#include "cpu/cast/kernels.h"

namespace narrowcast::testing {

// Runs `body` once on each vector target that was built and that this processor has.
inline void for_each_vector_target(const std::function<void()>& body) {
  static const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  for (const int64_t target : targets) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(cpu::vector_target(), target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace narrowcast::testing
