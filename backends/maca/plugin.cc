// MetaX's devices, with mcBLASLt as a second provider.
#include <mcblas/mcblas.h>
#include <mcblas/mcblasLt.h>

#define NC_LT(name) mcblasLt##name
#define NC_LT_CONSTANT(name) MCBLASLT_##name
#define NC_BLAS_CONSTANT(name) MCBLAS_##name
#define NC_REAL_TYPE(name) MACA_R_##name
#include "gpu/lt_library.h"

namespace narrowcast::gpu {
namespace {

// Its FP8 encoding is not published, so 8-bit formats go through bf16.
class McblasLt : public LtLibrary {
 public:
  const char* name() const override { return "mcblas"; }

  // The library comes with the runtime.
  std::string version() const override {
    int number = 0;
    check(mcRuntimeGetVersion(&number), "asking for the version");
    return std::to_string(number);
  }
};

}  // namespace
}  // namespace narrowcast::gpu

extern "C" const nc_plugin* narrowcast_plugin(nc_error* error) {
  using narrowcast::gpu::check;
  const auto start = [] { check(mcInit(0), "no device can be used"); };
  if (narrowcast::gpu::guarded(error, start) != NC_OK) return nullptr;
  static const auto* const library = new (std::nothrow) narrowcast::gpu::McblasLt;
  return narrowcast::gpu::open_plugin("maca", library, error);
}
