// What each format costs a linear layer, in bytes of weights and in error.
// Usage: linear_layer [FORMAT...]
#include <narrowcast/narrowcast.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <span>
#include <string>
#include <vector>

namespace nc = narrowcast;

namespace {

constexpr int64_t kTokens = 64;
constexpr int64_t kInputs = 256;
constexpr int64_t kOutputs = 128;

std::span<float> values_of(const nc::Tensor& tensor) {
  return {tensor.data<float>(), static_cast<size_t>(tensor.count())};
}

nc::Tensor random_matrix(int64_t rows, int64_t cols, std::mt19937& engine) {
  nc::Tensor matrix = nc::Tensor::empty({rows, cols});
  std::normal_distribution<float> normal;
  for (float& value : values_of(matrix)) value = normal(engine);
  return matrix;
}

double relative_error(std::span<const float> got, std::span<const float> exact) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(got[i] - exact[i], 2);
    size += std::pow(exact[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<nc::Format> formats(argv + 1, argv + argc);
  if (formats.empty()) formats = {"bf16", "mxfp8", "nvfp4", "bfp(wl=6,block=16)"};

  std::mt19937 engine(1);
  const nc::Tensor x = random_matrix(kTokens, kInputs, engine);
  const nc::Tensor weights = random_matrix(kOutputs, kInputs, engine);
  const nc::Tensor exact = nc::Tensor::empty({kTokens, kOutputs});
  nc::gemm(x, weights.transposed(), exact);

  for (const nc::Format& format : formats) {
    // The weights are encoded once; the activations are rounded inside the GEMM.
    const nc::Encoded packed = nc::encode(weights, format);
    const nc::Tensor y = nc::Tensor::empty({kTokens, kOutputs});
    nc::gemm({x, format}, packed.transposed(), y);
    std::printf("%-20s %6lld bytes  error %.2f%%\n", format.name().c_str(),
                static_cast<long long>(packed.codes().count()) + packed.scales().count(),
                100 * relative_error(values_of(y), values_of(exact)));
  }
} catch (const nc::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
