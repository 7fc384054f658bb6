// NVIDIA's devices, with cuBLASLt as a second provider.
#include <cublasLt.h>

#define NC_LT(name) cublasLt##name
#define NC_LT_CONSTANT(name) CUBLASLT_##name
#define NC_BLAS_CONSTANT(name) CUBLAS_##name
#define NC_REAL_TYPE(name) CUDA_R_##name
#include "gpu/lt_library.h"

#define NC_HAS_BLOCK_SCALES (CUDART_VERSION >= 12080)

namespace narrowcast::gpu {
namespace {

class CublasLt : public LtLibrary {
 public:
  const char* name() const override { return "cublaslt"; }
  std::string version() const override { return std::to_string(cublasLtGetVersion()); }

 private:
  std::string name_of(Algorithm algorithm, size_t /*rank*/) const override {
    std::string name;
    const auto add = [&](const char* label, cublasLtMatmulAlgoConfigAttributes_t attribute,
                         auto value) {
      require(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof value,
                                                   nullptr),
              "naming an algorithm");
      name.append(label).append(std::to_string(value));
    };
    add("algo", CUBLASLT_ALGO_CONFIG_ID, int32_t{});
    add("_tile", CUBLASLT_ALGO_CONFIG_TILE_ID, uint32_t{});
    add("_stages", CUBLASLT_ALGO_CONFIG_STAGES_ID, uint32_t{});
    add("_split", CUBLASLT_ALGO_CONFIG_SPLITK_NUM, int32_t{});
    add("_", CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, uint32_t{});
    add(".", CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, uint32_t{});
    add(".", CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, uint32_t{});
    add(".", CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, uint16_t{});
    add(".", CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, uint16_t{});
    return name;
  }

  Fp8Support fp8_support(const DeviceFacts& facts) const override {
    const int capability = vendor::capability(facts.architecture);
    return {.has_fp8 = capability >= 89,
            .has_mxfp8 = NC_HAS_BLOCK_SCALES && capability >= 100,
            .wants_tiled_scales = true};
  }

  DataType fp8_type(LibraryType type, const DeviceFacts& /*facts*/) const override {
    return type == LibraryType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  }

#if NC_HAS_BLOCK_SCALES
  void use_block_scales(Description product) const override {
    set(product, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
    set(product, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
  }
#endif

  // It would assume 256 bytes of alignment, and may add the parts of a split K in D's type.
  void restrict_choices(Preference preference) const override {
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(preference, operand, uint32_t{16});
    }
    prefer(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
};

}  // namespace
}  // namespace narrowcast::gpu

extern "C" const nc_plugin* narrowcast_plugin(nc_error* error) {
  static const auto* const library = new (std::nothrow) narrowcast::gpu::CublasLt;
  return narrowcast::gpu::open_plugin("cuda", library, error);
}
