#include "arrays.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "formats/names.h"
#include "runtime/check.h"
#include "runtime/plugins.h"

namespace narrowcast::python {
namespace {

namespace nb = nanobind;
using runtime::refuse;

constexpr auto kGpuKinds = std::to_array<std::string_view>({"cuda", "hip", "maca"});
constexpr size_t kHugePage = size_t{2} << 20;

constexpr nb::dlpack::dtype half_width(nb::dlpack::dtype_code code) {
  return {static_cast<uint8_t>(code), 16, 1};
}

// Where a type has two spellings, DLPack's own comes first.
constexpr auto kTypes = std::to_array<std::pair<DType, nb::dlpack::dtype>>({
    {DType::fp32, nb::dtype<float>()},
    {DType::fp64, nb::dtype<double>()},
    {DType::fp16, half_width(nb::dlpack::dtype_code::Float)},
    {DType::bf16, half_width(nb::dlpack::dtype_code::Bfloat)},
    {DType::bf16, nb::dtype<uint16_t>()},
    {DType::uint8, nb::dtype<uint8_t>()},
    {DType::int32, nb::dtype<int32_t>()},
});

DType dtype_of(nb::dlpack::dtype type) {
  for (const auto& [ours, theirs] : kTypes) {
    if (type == theirs) return ours;
  }
  refuse("DLPack's type {} of {} bits is not one of ours", type.code, type.bits);
}

// One of kGpuKinds.
std::atomic<const char*> cuda_kind = "cuda";

Device device_of(const Array& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value:
      return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return Device(fmt::format("{}:{}", cuda_kind.load(), array.device_id()));
    case nb::device::rocm::value:
      return Device("hip:" + std::to_string(array.device_id()));
    default:
      refuse("DLPack's device type {} has no back end", array.device_type());
  }
}

}  // namespace

void set_cuda_kind(std::string_view kind) {
  cuda_kind = kGpuKinds.at(formats::index_of_name("kind of GPU", kind, kGpuKinds)).data();
}

Tensor view_of(std::string_view name, const Array& array) {
  try {
    return Tensor::view(const_cast<void*>(array.data()), dtype_of(array.dtype()),
                        std::span(array.shape_ptr(), array.ndim()),
                        std::span(array.stride_ptr(), array.ndim()), device_of(array));
  } catch (const InvalidArgument& error) {
    refuse("{}: {}", name, error.what());
  }
}

Tensor view_of(std::string_view name, const std::optional<Array>& array) {
  return array ? view_of(name, *array) : Tensor();
}

nb::object array_of(const Tensor& tensor, bool for_torch) {
  const auto type = std::ranges::find(kTypes, tensor.dtype(), &decltype(kTypes)::value_type::first);
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const runtime::DeviceState& device = runtime::state_of(tensor.device());
  const int kind = device.info.host_memory != 0      ? nb::device::cpu::value
                   : device.name.starts_with("hip:") ? nb::device::rocm::value
                                                     : nb::device::cuda::value;
  const auto borrow = [&]<class Framework>() {
    return nb::ndarray<Framework>(tensor.data(), shape.size(), shape.data(), nb::handle(),
                                  tensor.strides().data(), type->second, kind, device.ordinal)
        .cast(nb::rv_policy::reference);
  };
  if (for_torch) return borrow.operator()<nb::pytorch>();
  if (tensor.dtype() == DType::bf16) refuse("NumPy has no bf16");
  return borrow.operator()<nb::numpy>();
}

Stream stream_of(const Tensor& tensor, uintptr_t handle) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives its streams as integers.
  return Stream::borrow(tensor.device(), reinterpret_cast<void*>(handle));
}

void advise_huge_pages(const Array& array) {
  if (array.device_type() != nb::device::cpu::value) return;
  void* start = const_cast<void*>(array.data());
  size_t bytes = array.nbytes();
  // It is only advice, so failure is fine.
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

}  // namespace narrowcast::python
