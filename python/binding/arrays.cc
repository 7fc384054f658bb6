#include "arrays.h"

#include <sys/mman.h>

#include <memory>
#include <string>

#include "runtime/check.h"

namespace narrowcast::python {
namespace {

namespace nb = nanobind;
using runtime::refuse;

constexpr size_t kHugePage = size_t{2} << 20;

DType dtype_of(nb::dlpack::dtype type) {
  constexpr nb::dlpack::dtype kHalf = {static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
  constexpr nb::dlpack::dtype kBfloat = {static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16,
                                         1};
  if (type == nb::dtype<float>()) return DType::fp32;
  if (type == nb::dtype<double>()) return DType::fp64;
  if (type == kHalf) return DType::fp16;
  if (type == kBfloat || type == nb::dtype<uint16_t>()) return DType::bf16;
  if (type == nb::dtype<uint8_t>()) return DType::uint8;
  refuse("DLPack's type {} of {} bits is not one of ours", type.code, type.bits);
}

Device device_of(const Array& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value:
      return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return Device("cuda:" + std::to_string(array.device_id()));
    case nb::device::rocm::value:
      return Device("hip:" + std::to_string(array.device_id()));
    default:
      refuse("DLPack's device type {} has no back end", array.device_type());
  }
}

}  // namespace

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
