find_package(PkgConfig REQUIRED)
pkg_check_modules(openblas REQUIRED IMPORTED_TARGET openblas)

add_library(bench_limits MODULE limits.cc)
target_include_directories(bench_limits PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(bench_limits PRIVATE nc_cpu)
set_target_properties(bench_limits PROPERTIES PREFIX "")

add_executable(narrowcast_bench_tuning tuning.cc)
target_link_libraries(narrowcast_bench_tuning PRIVATE nc_ops OpenMP::OpenMP_CXX)
add_dependencies(narrowcast_bench_tuning narrowcast_plugins)

if(TARGET onednn_plugin)
  add_executable(narrowcast_bench_grouped grouped.cc)
  target_include_directories(narrowcast_bench_grouped SYSTEM PRIVATE ${ONEDNN_INCLUDE_DIR})
  target_link_libraries(narrowcast_bench_grouped PRIVATE
    nc_ops OpenMP::OpenMP_CXX PkgConfig::openblas ${ONEDNN_LIBRARY})
  add_dependencies(narrowcast_bench_grouped narrowcast_plugins)
endif()
