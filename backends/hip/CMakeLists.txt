set(rocm_folders $ENV{ROCM_PATH} /opt/rocm)
find_program(NARROWCAST_HIP_COMPILER NAMES amdclang++ clang++
  PATHS ${rocm_folders} PATH_SUFFIXES bin llvm/bin NO_DEFAULT_PATH)
find_path(HIP_INCLUDE_DIR hip/hip_runtime.h HINTS ${rocm_folders} PATH_SUFFIXES include)
find_library(HIP_LIBRARY amdhip64 HINTS ${rocm_folders} PATH_SUFFIXES lib)
if(NOT NARROWCAST_HIP_COMPILER OR NOT HIP_INCLUDE_DIR OR NOT HIP_LIBRARY)
  return()
endif()
cmake_path(GET HIP_INCLUDE_DIR PARENT_PATH rocm)

# AMD's code runs only on the architecture that it was built for, so this machine's come first.
if(NOT NARROWCAST_HIP_ARCHITECTURES)
  execute_process(COMMAND ${rocm}/llvm/bin/amdgpu-arch OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "gfx[0-9a-f]+" present "${listing}")
  list(REMOVE_DUPLICATES present)
  if(NOT present)
    set(present gfx90a gfx942 gfx1100)
  endif()
endif()
set(NARROWCAST_HIP_ARCHITECTURES "${present}" CACHE STRING "What to build for")
set(NARROWCAST_HIP_FLAGS "" CACHE STRING "More arguments of the HIP compiler, as a list")
list(JOIN NARROWCAST_HIP_ARCHITECTURES , architectures)
narrowcast_gpu_library(nc_hip VENDOR ${CMAKE_CURRENT_SOURCE_DIR}
  KERNEL_COMPILER ${NARROWCAST_HIP_COMPILER} -x hip -O3 -fPIC -ffp-contract=off
    -fno-gpu-flush-denormals-to-zero --rocm-path=${rocm} --offload-arch=${architectures}
    $<$<BOOL:${NARROWCAST_WERROR}>:-Werror> ${NARROWCAST_HIP_FLAGS})
target_compile_definitions(nc_hip PUBLIC __HIP_PLATFORM_AMD__)
target_include_directories(nc_hip SYSTEM PUBLIC ${HIP_INCLUDE_DIR})
target_link_libraries(nc_hip PUBLIC ${HIP_LIBRARY})

find_library(RCCL_LIBRARY rccl HINTS ${rocm}/lib)
if(RCCL_LIBRARY AND EXISTS ${HIP_INCLUDE_DIR}/rccl/rccl.h)
  target_compile_definitions(nc_hip PUBLIC NARROWCAST_HAS_RCCL)
  target_link_libraries(nc_hip PUBLIC ${RCCL_LIBRARY})
endif()

narrowcast_gpu_plugin(hip_plugin hip plugin.cc nc_hip)
find_library(HIPBLASLT_LIBRARY hipblaslt HINTS ${rocm}/lib)
if(HIPBLASLT_LIBRARY AND EXISTS ${HIP_INCLUDE_DIR}/hipblaslt/hipblaslt.h)
  target_compile_definitions(hip_plugin PRIVATE NARROWCAST_HAS_HIPBLASLT)
  target_link_libraries(hip_plugin PRIVATE ${HIPBLASLT_LIBRARY})
endif()
message(STATUS "Building the hip plug-in for ${NARROWCAST_HIP_ARCHITECTURES}")
