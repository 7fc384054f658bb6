#include "network/harness.h"

#include <omp.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace narrowcast::testing {
namespace {

// Odd, so that no tensor is aligned.
constexpr int64_t kGuard = 33;
constexpr uint32_t kGuardBits = 0x7FC5A5A5;

void write(const Matrix& values, const Tensor& tensor) {
  for (int64_t r = 0; r < values.rows; ++r) {
    for (int64_t c = 0; c < values.cols; ++c) {
      tensor.data<float>()[r * tensor.strides()[0] + c] = static_cast<float>(values(r, c));
    }
  }
}

}  // namespace

Matrix random_matrix(Random& random, int64_t rows, int64_t cols, double spread, double centre) {
  Matrix result(rows, cols);
  for (double& value : result.values) value = static_cast<float>(centre + spread * random.real());
  return result;
}

Ids random_ids(Random& random, int64_t count, int vocabulary) {
  Ids ids(count);
  for (int32_t& id : ids) id = random.between(0, vocabulary - 1);
  return ids;
}

Matrix sum(Matrix a, const Matrix& b) {
  for (size_t i = 0; i < a.values.size(); ++i) a.values[i] += b.values[i];
  return a;
}

Matrix read(const Tensor& tensor) {
  Matrix result(tensor.count() / tensor.size(-1), tensor.size(-1));
  const int64_t stride = tensor.rank() == 2 ? tensor.strides()[0] : result.cols;
  for (int64_t r = 0; r < result.rows; ++r) {
    std::copy_n(tensor.data<float>() + r * stride, result.cols, &result(r, 0));
  }
  return result;
}

Arena::~Arena() {
  const auto is_guard = [](float value) { return std::bit_cast<uint32_t>(value) == kGuardBits; };
  for (const std::vector<float>& block : blocks_) {
    EXPECT_TRUE(std::all_of(block.begin(), block.begin() + kGuard, is_guard)) << "wrote before";
    EXPECT_TRUE(std::all_of(block.end() - kGuard, block.end(), is_guard)) << "wrote beyond";
  }
}

Tensor Arena::blank(Sizes shape) {
  const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  auto& block = blocks_.emplace_back(count + 2 * kGuard, std::bit_cast<float>(kGuardBits));
  return Tensor::view(block.data() + kGuard, DType::fp32, shape);
}

Tensor Arena::matrix(const Matrix& values) {
  Tensor tensor = blank({values.rows, values.cols});
  write(values, tensor);
  return tensor;
}

Tensor Arena::vector(const Matrix& values) {
  return matrix(values).reshaped({values.rows * values.cols});
}

Tensor Arena::padded(const Matrix& values) {
  Tensor tensor = blank({values.rows, values.cols + 3}).slice(1, 0, values.cols);
  write(values, tensor);
  return tensor;
}

Tensor Arena::ids(const Ids& values, Sizes shape) {
  Tensor tensor = Tensor::empty(shape, DType::int32);
  tensor.copy_from_host(values.data(), Stream());
  return tensor;
}

::testing::AssertionResult close(const Matrix& got, const Matrix& wanted, double tolerance,
                                 double floor) {
  if (got.values.size() != wanted.values.size()) {
    return ::testing::AssertionFailure() << "the sizes differ";
  }
  double largest = floor;
  for (const double value : wanted.values) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < got.values.size(); ++i) {
    if (!(std::abs(got.values[i] - wanted.values[i]) <= tolerance * largest)) {
      return ::testing::AssertionFailure()
             << "element " << i << " is " << got.values[i] << ", not " << wanted.values[i];
    }
  }
  return ::testing::AssertionSuccess();
}

void expect_everywhere(const std::function<Results(Arena&)>& op, const Results& wanted,
                       double tolerance, double floor) {
  const auto run_on = [&](int threads) {
    const int before = omp_get_max_threads();
    omp_set_num_threads(threads);
    Arena arena;
    Results results = op(arena);
    omp_set_num_threads(before);
    return results;
  };
  for_each_vector_target([&] {
    const Results alone = run_on(1);
    ASSERT_EQ(alone.size(), wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      EXPECT_TRUE(close(alone[i], wanted[i], tolerance, floor)) << "in result " << i;
    }
    for (const int threads : {2, 3}) {
      const Results shared = run_on(threads);
      for (size_t i = 0; i < wanted.size(); ++i) {
        EXPECT_TRUE(close(shared[i], alone[i], 0)) << "in result " << i << " on " << threads;
      }
    }
  });
}

}  // namespace narrowcast::testing
