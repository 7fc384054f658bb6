// Choosing the kernel of a GEMM.
#pragma once

#include <memory>

#include "runtime/kernel.h"

namespace narrowcast::ops {

// `call` is a validated NC_OP_GEMM. Tunes the problem if it is new; never touches its tensors.
std::shared_ptr<const runtime::Kernel> choose_gemm_kernel(const runtime::Call& call);

}  // namespace narrowcast::ops
