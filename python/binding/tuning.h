#pragma once

#include <nanobind/nanobind.h>

namespace narrowcast::python {

// The tuner's settings, and users' kernels.
void bind_tuning(nanobind::module_& module);

}  // namespace narrowcast::python
