// A plain GEMM on host memory, in several right ways and many wrong ones.
#pragma once

#include <cstdint>

#include "narrowcast/plugin.h"

namespace narrowcast::testing {

enum class Method : uint8_t {
  // Right.
  in_order,
  backwards_in_fp64,
  scales_last,  // multiplies the elements first, as matrix units do
  // Wrong.
  tf32_a,
  tf32_b,
  bf16_products,
  one_bit_short,
  bf16_sums,
  unrounded_a,
  unrounded_b,
  always_nearest,
  ignores_offset,
  ignores_alpha,
  beta_is_one,
  overwrites_if_beta_is_one,
  reads_d,
  ignores_bias,
  truncates_output,
  first_batch_of_b,
  short_sums_in_edge_tiles,
  one_term_lost,
  last_output_unwritten,
  writes_before,
  writes_after,
  adds_in_gaps,
};

void mock_gemm(Method method, const nc_problem& problem);

}  // namespace narrowcast::testing
