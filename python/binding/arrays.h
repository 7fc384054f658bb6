// DLPack tensors as narrowcast's. Nothing here touches a Python object, so none needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>

#include "narrowcast/tensor.h"

namespace narrowcast::python {

using Array = nanobind::ndarray<nanobind::ro>;

// A view of the array's memory. `name` is the argument's, for errors. NumPy cannot export bf16, so
// uint16 stands for it.
Tensor view_of(std::string_view name, const Array& array);
Tensor view_of(std::string_view name, const std::optional<Array>& array);

// The stream with the vendor's `handle`, on the tensor's device.
Stream stream_of(const Tensor& tensor, uintptr_t handle);

// Asks for huge pages under a new contiguous array, which makes its first touch three times faster.
void advise_huge_pages(const Array& array);

}  // namespace narrowcast::python
