// Libraries take their threads from OpenMP, in whatever state those are. These scopes set that
// state, and put it back.
#pragma once

#include <omp.h>

#include <algorithm>
#include <optional>

#include "cpu/threads.h"

namespace narrowcast::library {

// Gives this thread's parallel regions exactly as many threads as omp_get_max_threads reports.
// OpenBLAS's threads wait for each other, so a smaller team than it asked for would hang.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) {
    omp_set_dynamic(0);
    const bool can_fork = omp_get_active_level() < omp_get_max_active_levels();
    omp_set_num_threads(can_fork ? std::clamp(threads, 1, omp_get_thread_limit()) : 1);
  }
  ~ThreadCount() {
    omp_set_num_threads(threads_);
    omp_set_dynamic(dynamic_);
  }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;

 private:
  int threads_ = omp_get_max_threads();
  int dynamic_ = omp_get_dynamic();
};

// ExactArithmetic for the whole pool, whose threads inherit flush-to-zero from their creator.
class ExactPool {
 public:
  explicit ExactPool(int threads) : threads_(threads) {
    if (threads_ <= 1) return;
#pragma omp parallel num_threads(threads_)
    state().emplace();
  }
  ~ExactPool() {
    if (threads_ <= 1) return;
#pragma omp parallel num_threads(threads_)
    state().reset();
  }
  ExactPool(const ExactPool&) = delete;
  ExactPool& operator=(const ExactPool&) = delete;

 private:
  static std::optional<cpu::ExactArithmetic>& state() {
    thread_local std::optional<cpu::ExactArithmetic> exact;
    return exact;
  }
  int threads_;
};

}  // namespace narrowcast::library
