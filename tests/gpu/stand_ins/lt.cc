#include "lt.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <string_view>
#include <vector>

#include "formats/elements.h"
#include "formats/rounding.h"

namespace narrowcast::lt {

struct HandleState {
  int device = 0;
  bool has_stream = false;
  emulator::Stream_t stream = nullptr;
};

struct ProductState {
  ComputeType compute;
  Operation operations[2] = {};
  Epilogue epilogue = kNoEpilogue;
  const float* bias = nullptr;
  const void* scales[2] = {};
  ScaleMode modes[2] = {};
};

struct LayoutState {
  DataType type;
  int64_t rows;
  int64_t cols;
  int64_t ld;
  int32_t batches = 1;
  int64_t batch_offset = 0;
};

struct PreferenceState {
  uint64_t workspace_bytes = 0;
};

namespace {

// The second sums K backwards, and keeps its sums in the workspace.
constexpr int kForwards = 11;
constexpr int kBackwards = 42;

template <class T>
Status assign(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof(T))
    return kInvalidValue;  // NOLINT(bugprone-sizeof-expression): a pointer too
  std::memcpy(&field, value, bytes);
  return kSuccess;
}

nc_element element_of(DataType type) {
  using formats::float_element;
  const nc_element elements[] = {
      float_element(8, 23, NC_SPECIALS_IEEE), float_element(5, 10, NC_SPECIALS_IEEE),
      float_element(8, 7, NC_SPECIALS_IEEE),  float_element(4, 3, NC_SPECIALS_FN),
      float_element(5, 2, NC_SPECIALS_IEEE),  float_element(4, 3, NC_SPECIALS_FNUZ),
      float_element(5, 2, NC_SPECIALS_FNUZ)};
  return elements[type];
}

// Column-major.
struct View {
  const void* data;
  LayoutState layout;

  int64_t offset(int64_t batch, int64_t row, int64_t col) const {
    return batch * layout.batch_offset + col * layout.ld + row;
  }
  float at(int64_t batch, int64_t row, int64_t col) const {
    const nc_element type = element_of(layout.type);
    return static_cast<float>(
        formats::value_of(type, formats::load_code(data, offset(batch, row, col), type.bits)));
  }
  void set(int64_t batch, int64_t row, int64_t col, float value) const {
    const nc_element type = element_of(layout.type);
    const double rounded = formats::round_to(formats::grid_of(type), value, NC_ROUND_NEAREST);
    formats::store_code(const_cast<void*>(data), offset(batch, row, col), type.bits,
                        formats::code_of(type, rounded));
  }
};

int64_t depth_of(const ProductState& product, const LayoutState& a) {
  return product.operations[0] == kTransposed ? a.rows : a.cols;
}

// As [line][k], under any block scales.
std::vector<float> lines_of(const ProductState& product, int side, const View& x, int64_t batch) {
  const bool is_dense = (product.operations[side] == kTransposed) == (side == 0);
  const int64_t depth = is_dense ? x.layout.rows : x.layout.cols;
  std::vector<float> values(x.layout.rows * x.layout.cols);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    float value = is_dense ? x.at(batch, i % depth, i / depth) : x.at(batch, i / depth, i % depth);
    if (product.compute == kComputeTf32) {
      value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0x1fffU);
    }
    if (product.modes[side] == kVec32) {
      const int code = static_cast<const uint8_t*>(product.scales[side])[i / 32];
      value = code == 0xff ? NAN : std::ldexp(value, code - 127);
    }
    values[i] = value;
  }
  return values;
}

Status judge(const ProductState& product, const LayoutState& a, const LayoutState& b,
             const LayoutState& c, const LayoutState& d) {
  const int64_t depth = depth_of(product, a);
  const bool is_b_plain = product.operations[1] == kPlain;
  if (a.rows * a.cols != d.rows * depth || (is_b_plain ? b.rows : b.cols) != depth ||
      b.rows * b.cols != d.cols * depth || c.rows != d.rows || c.cols != d.cols ||
      a.batches != d.batches || b.batches != d.batches || c.batches != d.batches) {
    return kInvalidValue;
  }
  const bool has_bias = product.epilogue == kBias;
  const bool has_scales = product.scales[0] != nullptr || product.scales[1] != nullptr;
  if (c.type != d.type || d.type > kR16BF || (has_bias && d.type != kR32F)) return kNotSupported;
  if (a.type < kE4M3) {
    return a.type == b.type && (d.type == kR32F || d.type == a.type) && !has_scales ? kSuccess
                                                                                    : kNotSupported;
  }
  emulator::DeviceProp_t device;
  if (emulator::GetDeviceProperties(&device, 0) != emulator::Success) return kInvalidValue;
  const bool is_fnuz = device.architecture == std::string_view("gfx942");
  const bool is_ocp = device.architecture == std::string_view("gfx950");
  const auto is_native = [&](DataType type) {
    return type >= kE4M3Fnuz ? is_fnuz : is_ocp && type >= kE4M3;
  };
  const bool has_blocks = product.modes[0] == kVec32;
  const bool fits = is_native(a.type) && is_native(b.type) && !has_bias && is_b_plain &&
                    product.operations[0] == kTransposed && a.ld % 16 == 0 && b.ld % 16 == 0 &&
                    product.modes[0] == product.modes[1] && (is_ocp || !has_blocks) &&
                    depth % (has_blocks ? 128 : 16) == 0;
  return fits ? kSuccess : kNotSupported;
}

size_t workspace_of(int algorithm, const LayoutState& d) {
  return algorithm == kBackwards ? d.rows * sizeof(float) : 0;
}

}  // namespace

Status Create(Handle* handle) {
  // hipBLASLt clears memory here, which no mode of capture allows.
  auto mode = emulator::StreamCaptureModeGlobal;
  void* memory = nullptr;
  const bool is_allowed = emulator::ThreadExchangeStreamCaptureMode(&mode) == emulator::Success &&
                          emulator::Malloc(&memory, 1) == emulator::Success &&
                          emulator::Free(memory) == emulator::Success;
  if (emulator::ThreadExchangeStreamCaptureMode(&mode) != emulator::Success || !is_allowed) {
    return kAllocFailed;
  }
  *handle = new HandleState;
  return emulator::GetDevice(&(*handle)->device) == emulator::Success ? kSuccess : kAllocFailed;
}

Status Destroy(Handle handle) {
  delete handle;
  return kSuccess;
}

Status GetVersion(Handle /*handle*/, int* version) {
  *version = 1;
  return kSuccess;
}

Status MatmulDescCreate(Product* product, ComputeType compute, DataType scale_type) {
  if (scale_type != kR32F) return kNotSupported;
  *product = new ProductState{compute};
  return kSuccess;
}

Status MatmulDescSetAttribute(Product product, ProductAttribute attribute, const void* value,
                              size_t bytes) {
  if (attribute <= kTransB) return assign(product->operations[attribute - kTransA], value, bytes);
  if (attribute == kEpilogue) return assign(product->epilogue, value, bytes);
  if (attribute == kBiasPointer) return assign(product->bias, value, bytes);
  if (attribute >= kScaleModeA)
    return assign(product->modes[attribute - kScaleModeA], value, bytes);
  return assign(product->scales[attribute - kScalePointerA], value, bytes);
}

Status MatmulDescDestroy(Product product) {
  delete product;
  return kSuccess;
}

Status MatrixLayoutCreate(Layout* layout, DataType type, uint64_t rows, uint64_t cols, int64_t ld) {
  if (rows == 0 || cols == 0 || ld < static_cast<int64_t>(rows)) return kInvalidValue;
  *layout = new LayoutState{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld};
  return kSuccess;
}

Status MatrixLayoutSetAttribute(Layout layout, LayoutAttribute attribute, const void* value,
                                size_t bytes) {
  return attribute == kBatchCount ? assign(layout->batches, value, bytes)
                                  : assign(layout->batch_offset, value, bytes);
}

Status MatrixLayoutDestroy(Layout layout) {
  delete layout;
  return kSuccess;
}

Status MatmulPreferenceCreate(Preference* preference) {
  *preference = new PreferenceState;
  return kSuccess;
}

Status MatmulPreferenceSetAttribute(Preference preference, PreferenceAttribute /*attribute*/,
                                    const void* value, size_t bytes) {
  return assign(preference->workspace_bytes, value, bytes);
}

Status MatmulPreferenceDestroy(Preference preference) {
  delete preference;
  return kSuccess;
}

Status MatmulAlgoGetHeuristic(Handle /*handle*/, Product product, Layout a, Layout b, Layout c,
                              Layout d, Preference preference, int wanted, HeuristicResult* results,
                              int* count) {
  *count = 0;
  if (const Status status = judge(*product, *a, *b, *c, *d); status != kSuccess) return status;
  for (const int index : {kForwards, kBackwards}) {
    if (*count < wanted && workspace_of(index, *d) <= preference->workspace_bytes) {
      results[(*count)++] = {{index}, workspace_of(index, *d), kSuccess};
    }
  }
  return kSuccess;
}

Status Matmul(Handle handle, Product product, const void* alpha, const void* a, Layout a_layout,
              const void* b, Layout b_layout, const void* beta, const void* c, Layout c_layout,
              void* d, Layout d_layout, const Algorithm* algorithm, void* workspace,
              size_t workspace_bytes, emulator::Stream_t stream) {
  const Status status = judge(*product, *a_layout, *b_layout, *c_layout, *d_layout);
  if (status != kSuccess) return status;
  uintptr_t address_bits = 0;
  for (const void* address : {a, b, c, static_cast<const void*>(d), product->scales[0],
                              product->scales[1], static_cast<const void*>(product->bias)}) {
    address_bits |= reinterpret_cast<uintptr_t>(address);
  }
  int device = 0;
  if (address_bits % 16 != 0 || workspace_bytes < workspace_of(algorithm->index, *d_layout) ||
      emulator::GetDevice(&device) != emulator::Success || device != handle->device ||
      (handle->has_stream && handle->stream != stream)) {
    return kInvalidValue;
  }
  *handle = {device, true, stream};

  const auto work = [p = *product, left = View{a, *a_layout}, right = View{b, *b_layout},
                     addend = View{c, *c_layout}, out = View{d, *d_layout},
                     gain = *static_cast<const float*>(alpha),
                     keep = *static_cast<const float*>(beta),
                     sums = algorithm->index == kBackwards ? static_cast<float*>(workspace)
                                                           : nullptr] {
    const int64_t depth = depth_of(p, left.layout);
    double factor = gain;
    for (const int side : {0, 1}) {
      if (p.scales[side] && p.modes[side] == kScalar)
        factor *= *static_cast<const float*>(p.scales[side]);
    }
    for (int64_t batch = 0; batch < out.layout.batches; ++batch) {
      const std::vector<float> rows = lines_of(p, 0, left, batch);
      const std::vector<float> cols = lines_of(p, 1, right, batch);
      for (int64_t i = 0; i < out.layout.rows * out.layout.cols; ++i) {
        const int64_t row = i % out.layout.rows;
        const int64_t col = i / out.layout.rows;
        float local = 0;
        float& sum = sums != nullptr ? (sums[row] = 0) : local;
        for (int64_t step = 0; step < depth; ++step) {
          const int64_t k = sums != nullptr ? depth - 1 - step : step;
          sum += rows[row * depth + k] * cols[col * depth + k];
        }
        const double value = sum * factor + (keep != 0 ? keep * addend.at(batch, row, col) : 0) +
                             (p.epilogue == kBias ? p.bias[row] : 0);
        out.set(batch, row, col, static_cast<float>(value));
      }
    }
  };
  return emulator::Enqueue(stream, work) == emulator::Success ? kSuccess : kInvalidValue;
}

}  // namespace narrowcast::lt
