// AMD's devices, with hipBLASLt as a second provider if the build found it.
#ifdef NARROWCAST_HAS_HIPBLASLT
#include <hipblaslt/hipblaslt.h>

#include <hipblaslt/hipblaslt-ext.hpp>

#define NC_LT(name) hipblasLt##name
#define NC_LT_CONSTANT(name) HIPBLASLT_##name
#define NC_BLAS_CONSTANT(name) HIPBLAS_##name
#define NC_REAL_TYPE(name) HIP_R_##name
#include "gpu/lt_library.h"

// ROCm 7 brought the OCP types and block scales.
#define NC_HAS_OCP_TYPES (HIPBLASLT_VERSION_MAJOR >= 1)

namespace narrowcast::gpu {
namespace {

class HipblasLt : public LtLibrary {
 public:
  const char* name() const override { return "hipblaslt"; }

  // Of the library that is loaded, since its solutions' numbers change from release to release.
  std::string version() const override {
    const CurrentDevice current(0);
    int number = 0;
    hipblasLtHandle_t handle = open_handle();
    const Status status = hipblasLtGetVersion(handle, &number);
    require(hipblasLtDestroy(handle), "closing the library");
    require(status, "asking for the version");
    return std::to_string(number);
  }

 private:
  std::string name_of(Algorithm algorithm, size_t /*rank*/) const override {
    return "solution" + std::to_string(hipblaslt_ext::getIndexFromAlgo(algorithm));
  }

  Fp8Support fp8_support(const DeviceFacts& facts) const override {
    if (facts.architecture == "gfx942") return {.has_fp8 = true, .is_fnuz = true};
    const bool is_cdna4 = facts.architecture == "gfx950";
    return {.has_fp8 = NC_HAS_OCP_TYPES && (is_cdna4 || facts.architecture.starts_with("gfx12")),
            .has_mxfp8 = NC_HAS_OCP_TYPES && is_cdna4};
  }

  DataType fp8_type(LibraryType type, [[maybe_unused]] const DeviceFacts& facts) const override {
    const bool is_e4m3 = type == LibraryType::e4m3;
#if NC_HAS_OCP_TYPES
    if (!fp8_support(facts).is_fnuz) return is_e4m3 ? HIP_R_8F_E4M3 : HIP_R_8F_E5M2;
#endif
    return is_e4m3 ? HIP_R_8F_E4M3_FNUZ : HIP_R_8F_E5M2_FNUZ;
  }

#if NC_HAS_OCP_TYPES
  void use_block_scales(Description product) const override {
    set(product, HIPBLASLT_MATMUL_DESC_A_SCALE_MODE, HIPBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
    set(product, HIPBLASLT_MATMUL_DESC_B_SCALE_MODE, HIPBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
  }
#endif
};

}  // namespace
}  // namespace narrowcast::gpu

extern "C" const nc_plugin* narrowcast_plugin(nc_error* error) {
  static const auto* const library = new (std::nothrow) narrowcast::gpu::HipblasLt;
  return narrowcast::gpu::open_plugin("hip", library, error);
}
#else
#include "gpu/provider.h"

extern "C" const nc_plugin* narrowcast_plugin(nc_error* error) {
  return narrowcast::gpu::open_plugin("hip", nullptr, error);
}
#endif
