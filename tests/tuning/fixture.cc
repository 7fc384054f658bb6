#include "tuning/fixture.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "formats/storage.h"
#include "runtime/memory.h"
#include "runtime/plugins.h"
#include "tuning/observer.h"

namespace narrowcast::testing {
namespace {

class Memory {
 public:
  explicit Memory(Device device) : stream_(device) {}

  Tensor zeros(Sizes shape, DType dtype) {
    return owners_.emplace_back(Tensor::zeros(shape, dtype, stream_));
  }

  Tensor matrices(int64_t batch, int64_t rows, int64_t columns, DType dtype, Layout layout) {
    const int64_t area = (rows + 1) * (2 * columns + 3);
    const Tensor memory = zeros({batch * area}, dtype);
    std::vector<int64_t> strides = {rows * columns, columns, 1};
    if (layout == Layout::columns) strides = {rows * columns, 1, rows};
    if (layout == Layout::padded) strides = {area, columns + 3, 1};
    if (layout == Layout::reversed) strides = {area, -columns, 1};
    if (layout == Layout::strided) strides = {area, 2 * columns + 1, 2};
    if (layout == Layout::repeated) strides = {area, 0, 1};
    const int64_t origin = layout == Layout::reversed ? rows * columns : 0;
    return Tensor::view(memory.data<char>() + origin * formats::bytes_of(static_cast<int>(dtype)),
                        dtype, {batch, rows, columns}, strides, stream_.device());
  }

  Operand operand(const Side& side, int64_t batch, int64_t rows, int64_t columns, int k_axis) {
    if (side.shared) batch = 1;
    if (!side.encoded) {
      return {matrices(batch, rows, columns, side.dtype, side.layout), side.format, side.rounding};
    }
    const bool by_columns = side.layout == Layout::columns;
    const Encoded encoded =
        by_columns ? Encoded::empty(side.format, {batch, columns, rows}, 3 - k_axis, stream_)
                   : Encoded::empty(side.format, {batch, rows, columns}, k_axis, stream_);
    for (const Tensor& part : {encoded.codes(), encoded.scales(), encoded.tensor_scale()}) {
      runtime::fill_bytes(part, 0, stream_);
    }
    return by_columns ? encoded.transposed() : encoded;
  }

 private:
  Stream stream_;
  std::vector<Tensor> owners_;
};

}  // namespace

std::string Problem::run(Device device) const {
  Memory memory(device);
  const Tensor d = memory.matrices(batch, m, n, d_type, d_layout);
  GemmOptions options;
  if (c != Addend::none) {
    options.beta = 1;
    options.c = c == Addend::in_place ? d : memory.matrices(batch, m, n, d_type, c_layout);
  }
  if (bias) options.bias = memory.zeros({n}, DType::fp32);
  const tuning::ChoiceObserver observer;
  gemm(memory.operand(a, batch, m, k, 2), memory.operand(b, batch, k, n, 1), d, options);
  return observer.names().at(0);
}

void TuningTest::SetUp() {
  std::string name = ::testing::TempDir() + "narrowcast-tuning-XXXXXX";
  ASSERT_NE(mkdtemp(name.data()), nullptr);
  folder = name;
  settings.store = folder / "store.sqlite";
  mock_device();
  reset_mock();
  restart();
}

void TuningTest::TearDown() {
  // The leak checker cannot follow the mock's addresses.
  runtime::state_of(mock_device()).allocator.trim();
  std::filesystem::remove_all(folder);
}

void TuningTest::restart() {
  configure(settings);
  tuning::set_limits(limits);
  mock().events = 0;
}

void TuningTest::use_fresh_store() {
  std::filesystem::remove(settings.store);
  restart();
}

tuning::Record TuningTest::only_record() const {
  const auto all = records();
  EXPECT_EQ(all.size(), 1);
  return all.at(0);
}

tuning::Result TuningTest::result_of(const std::string& kernel) const {
  const auto results = only_record().outcome.results;
  return results.at(std::ranges::find(results, kernel, &tuning::Result::kernel) - results.begin());
}

std::string errors_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  EXPECT_NO_THROW(action());
  return ::testing::internal::GetCapturedStderr();
}

pid_t start_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child < 0) throw Error("cannot fork");
  if (child > 0) return child;
  constexpr int kPatienceSeconds = 120;
  alarm(kPatienceSeconds);
  try {
    _exit(body() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

bool succeeds(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace narrowcast::testing
