// Our kernels beside a threaded memcpy and OpenBLAS, in one process and on the same threads.
// Prints the Markdown tables of docs/performance.md. An argument picks one: `casts` or `gemm`.
#include <cblas.h>
#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <random>

#include "narrowcast/narrowcast.h"
#include "runtime/plugins.h"

namespace {

namespace nc = narrowcast;
using Work = std::function<void()>;

constexpr int kRounds = 31;

nc::Tensor random_tensor(int64_t rows, int64_t cols) {
  nc::Tensor tensor = nc::Tensor::empty({rows, cols});
  std::mt19937 engine(rows + cols);
  std::generate_n(
      tensor.data<float>(), tensor.count(),
      [&, normal = std::normal_distribution<float>()]() mutable { return normal(engine); });
  return tensor;
}

double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Comparison {
  double peer_seconds;
  std::string ratio;  // our speed over the peer's: the median, then the quartiles
};

// The two take turns, so that each ratio comes from one moment of a noisy machine.
Comparison compare(const Work& peer, const Work& ours) {
  peer();
  ours();  // tunes
  std::vector<double> times;
  std::vector<double> ratios;
  for (int round = 0; round < kRounds; ++round) {
    times.push_back(seconds_of(peer));
    ratios.push_back(times.back() / seconds_of(ours));
  }
  std::sort(times.begin(), times.end());
  std::sort(ratios.begin(), ratios.end());
  return {times[kRounds / 2], fmt::format("{:.2f} ({:.2f}-{:.2f})", ratios[kRounds / 2],
                                          ratios[kRounds / 4], ratios[kRounds * 3 / 4])};
}

void threaded_copy(const nc::Tensor& from, const nc::Tensor& to) {
#pragma omp parallel
  {
    const int64_t begin = from.count() * omp_get_thread_num() / omp_get_num_threads();
    const int64_t end = from.count() * (omp_get_thread_num() + 1) / omp_get_num_threads();
    std::memcpy(to.data<float>() + begin, from.data<float>() + begin,
                (end - begin) * sizeof(float));
  }
}

void compare_casts() {
  struct Case {
    const char* format;
    nc::Rounding rounding = nc::Rounding::nearest;
    int axis = 1;
  };
  const nc::Tensor x = random_tensor(4096, 4096);
  const nc::Tensor y = nc::Tensor::empty(x.shape());
  fmt::print("\n| Format | Rounding | Block axis | memcpy, ms | Rate over memcpy's |\n");
  fmt::print("|---|---|---|---|---|\n");
  for (const Case& row : std::initializer_list<Case>{{"bf16"},
                                                     {"e4m3fn"},
                                                     {"e2m1"},
                                                     {"fixed(wl=8,fl=4)"},
                                                     {"mxfp8"},
                                                     {"mxfp4"},
                                                     {"mxfp8", nc::Rounding::nearest, 0},
                                                     {"fp8"},
                                                     {"nvfp4"},
                                                     {"e4m3fn", nc::Rounding::stochastic},
                                                     {"mxfp4", nc::Rounding::stochastic}}) {
    const nc::Format format(row.format);
    const Comparison result =
        compare([&] { threaded_copy(x, y); },
                [&] { nc::quantize(x, format, y, {.rounding = row.rounding, .axis = row.axis}); });
    const bool has_axis = format.description().scales[0].along != NC_WHOLE_AXIS;
    fmt::print("| `{}` | {} | {} | {:.1f} | {} |\n", row.format, to_string(row.rounding),
               has_axis ? std::to_string(row.axis) : "", result.peer_seconds * 1e3, result.ratio);
  }
}

void compare_gemm(int m, int n, int k) {
  const nc::Tensor x = random_tensor(m, k);
  const nc::Tensor w = random_tensor(n, k);
  const nc::Tensor y = nc::Tensor::empty({m, n});
  const Work peer = [&] {
    if (m == 1) {
      return cblas_sgemv(CblasRowMajor, CblasNoTrans, n, k, 1, w.data<float>(), k, x.data<float>(),
                         1, 0, y.data<float>(), 1);
    }
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, x.data<float>(), k,
                w.data<float>(), k, 0, y.data<float>(), n);
  };
  fmt::print("| {} x {} x {} |", m, n, k);
  for (const nc::Format format : {"fp32", "bf16", "fp8", "mxfp8", "mxfp4"}) {
    const Comparison result = compare(peer, [&] {
      nc::gemm({x, format}, {w.transposed(), format}, y);
    });
    if (format == nc::Format()) fmt::print(" {:.0f} |", 2e-9 * m * n * k / result.peer_seconds);
    fmt::print(" {} |", result.ratio);
  }
  fmt::print("\n");
}

void compare_gemms() {
  fmt::print(
      "\n| M x N x K | OpenBLAS fp32, GFLOP/s | `fp32` | `bf16` | `fp8` | `mxfp8` | `mxfp4` |\n");
  fmt::print("|---|---|---|---|---|---|---|\n");
  compare_gemm(1024, 2304, 768);
  compare_gemm(1024, 768, 3072);
  compare_gemm(256, 3072, 768);
  compare_gemm(2048, 2048, 2048);
  compare_gemm(16, 4096, 4096);
  compare_gemm(1, 4096, 4096);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view part = argc > 1 ? argv[1] : "";
  if (!part.empty() && part != "casts" && part != "gemm") {
    throw nc::InvalidArgument(fmt::format("the argument is '{}'; it must be casts or gemm", part));
  }
  // Two thread pools would spin against each other, and slow both sides down.
  if (openblas_get_parallel() != OPENBLAS_OPENMP) {
    throw nc::Error("this OpenBLAS is not the OpenMP build; install libopenblas-openmp-dev");
  }
  fmt::print("{}, {} threads\n{}\n", nc::runtime::state_of(nc::Device()).info.model,
             omp_get_max_threads(), openblas_get_config());
  if (part != "gemm") compare_casts();
  if (part != "casts") compare_gemms();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "narrowcast_bench: %s\n", error.what());
  return 1;
}
