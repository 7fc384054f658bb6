// DLPack tensors as narrowcast's. Only array_of needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>

#include "narrowcast/tensor.h"

namespace narrowcast::python {

using Array = nanobind::ndarray<nanobind::ro>;

// Which plug-in drives the devices that DLPack calls CUDA: "cuda", "hip" or "maca".
void set_cuda_kind(std::string_view kind);

// A view of the array's memory. `name` is the argument's, for errors. NumPy cannot export bf16, so
// uint16 stands for it.
Tensor view_of(std::string_view name, const Array& array);
Tensor view_of(std::string_view name, const std::optional<Array>& array);

// The reverse, as a tensor of PyTorch or an array of NumPy that borrows the memory. Needs the GIL.
nanobind::object array_of(const Tensor& tensor, bool for_torch);

// The stream with the vendor's `handle`, on the tensor's device.
Stream stream_of(const Tensor& tensor, uintptr_t handle);

// Asks for huge pages under a new contiguous array, which makes its first touch three times faster.
void advise_huge_pages(const Array& array);

}  // namespace narrowcast::python
