cmake_minimum_required(VERSION 3.25)
project(narrowcast VERSION 0.1.0 LANGUAGES CXX)

option(NARROWCAST_TESTS "Build the tests" OFF)
option(NARROWCAST_BENCHMARKS "Build the benchmarks" OFF)
option(NARROWCAST_WERROR "Treat warnings as errors" OFF)
option(NARROWCAST_UNITY "Compile each target's files as one; turn it off while editing" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

narrowcast_layer(src/formats)
narrowcast_layer(backends/cpu PUBLIC nc_formats hwy::hwy OpenMP::OpenMP_CXX)
narrowcast_layer(src/runtime PUBLIC nc_formats fmt::fmt PRIVATE nc_cpu ${CMAKE_DL_LIBS})
narrowcast_layer(src/tuning PUBLIC nc_runtime PRIVATE SQLite::SQLite3)
narrowcast_layer(src/ops PUBLIC nc_tuning OpenMP::OpenMP_CXX)
narrowcast_layer(src/workers PUBLIC nc_ops PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
narrowcast_layer(src/workloads PUBLIC nc_ops PRIVATE yaml-cpp)
narrowcast_layer(src/train PUBLIC nc_workers PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX
  yaml-cpp)
narrowcast_layer(src/check PUBLIC nc_train)
narrowcast_layer(src/cli PUBLIC nc_check nc_workers nc_workloads nlohmann_json::nlohmann_json
  PRIVATE CLI11::CLI11)

narrowcast_optimise_little(nc_workers nc_check nc_cli)
# Vectors of scalable width cannot live in arrays, so Arm uses NEON. SSSE3 has no rounding
# instruction, and the AVX-512 variants add nothing that these kernels use.
target_compile_definitions(nc_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
# Changes no result, and lets the references round without calls or branches.
target_compile_options(nc_ops PRIVATE -fno-trapping-math)
target_compile_definitions(nc_runtime PRIVATE NARROWCAST_LIBDIR="${CMAKE_INSTALL_LIBDIR}")

add_executable(narrowcast_program src/cli/main.cc)
target_link_libraries(narrowcast_program PRIVATE nc_cli)
set_target_properties(narrowcast_program PROPERTIES OUTPUT_NAME narrowcast)

if(SKBUILD)
  add_subdirectory(python)
else()
  include(cmake/package.cmake)
endif()
include(cmake/plugins.cmake)
include(cmake/gpu.cmake)
include(cmake/mpi.cmake)
if(NARROWCAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(NARROWCAST_BENCHMARKS)
  add_subdirectory(bench)
endif()
