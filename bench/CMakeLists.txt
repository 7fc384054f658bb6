find_package(PkgConfig REQUIRED)
pkg_check_modules(openblas REQUIRED IMPORTED_TARGET openblas)

add_executable(narrowcast_bench compare.cc)
target_link_libraries(narrowcast_bench PRIVATE nc_ops OpenMP::OpenMP_CXX PkgConfig::openblas)
