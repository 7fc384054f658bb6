#pragma once

#include "emulator/language.h"
#include "mcr/mc_runtime_api.h"

#define __host__

struct dim3 {
  explicit dim3(unsigned count) : x(count) {}
  unsigned x;
};

#define mcLaunchKernelGGL(kernel, grid, block, shared_bytes, stream, ...) \
  narrowcast::emulator::launch_kernel(kernel, (grid).x, (block).x, stream, __VA_ARGS__)

template <class T>
T __shfl_xor_sync(uint64_t mask, T value, int distance) {
  // A mask of 32 bits, as in CUDA, would leave half of the wave out.
  return mask == ~uint64_t{0} ? narrowcast::emulator::shuffle_xor(value, distance) : T();
}
