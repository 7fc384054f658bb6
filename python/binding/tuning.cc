#include "tuning.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "narrowcast/tuning.h"
#include "narrowcast/user_kernel.h"

namespace narrowcast::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// Runs Python code from any thread. Its exception must not outlive the GIL, so only its text does.
template <class Work>
auto with_gil(const Work& work) {
  const nb::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const nb::python_error& error) {
    throw Error(std::string(nb::str(error.type().attr("__name__")).c_str()) + ": " +
                nb::str(error.value()).c_str());
  }
}

void register_callable(std::string name, std::string version, nb::callable multiply,
                       const std::optional<std::string>& format,
                       std::optional<nb::callable> accepts, const std::string& device,
                       bool for_torch) {
  UserKernel kernel = {.name = std::move(name), .version = std::move(version), .multiply = {}};
  kernel.device = Device(device);
  if (format) kernel.format = Format(*format);
  // A kernel stays for the life of the process, and so do these references.
  kernel.multiply = [call = multiply.release(), for_torch](const Tensor& a, const Tensor& b,
                                                           const Tensor& d, const Stream&) {
    with_gil([&] { call(array_of(a, for_torch), array_of(b, for_torch), array_of(d, for_torch)); });
  };
  if (accepts) {
    kernel.accepts = [call = accepts->release()](int64_t m, int64_t n, int64_t k) {
      return with_gil([&] { return static_cast<bool>(nb::bool_(call(m, n, k))); });
    };
  }
  const nb::gil_scoped_release release;
  register_kernel(std::move(kernel));
}

}  // namespace

void bind_tuning(nb::module_& module) {
  nb::enum_<TuneMode>(module, "TuneMode")
      .value("on", TuneMode::on)
      .value("cached", TuneMode::cached)
      .value("off", TuneMode::off)
      .value("record", TuneMode::record)
      .value("resume", TuneMode::resume);
  nb::class_<Settings>(module, "Settings")
      .def_rw("tune", &Settings::tune)
      .def_rw("store", &Settings::store)
      .def_rw("kernel", &Settings::kernel)
      .def_rw("deterministic", &Settings::deterministic)
      .def_rw("log", &Settings::log)
      .def_rw("shipped_stores", &Settings::shipped_stores);
  module.def("settings", &settings);
  module.def("configure", &configure, "settings"_a);
  module.def("register_kernel", &register_callable, "name"_a, "version"_a, "multiply"_a,
             "format"_a.none(), "accepts"_a.none(), "device"_a, "for_torch"_a);
}

}  // namespace narrowcast::python
