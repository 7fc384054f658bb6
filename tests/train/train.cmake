narrowcast_test(train nc_train OpenMP::OpenMP_CXX)

# The tests of whole training processes are part of cli_test.
set_source_files_properties(cli/checkpoint_test.cc PROPERTIES COMPILE_DEFINITIONS
  MPIEXEC="$<$<TARGET_EXISTS:mpi_module>:${MPIEXEC_EXECUTABLE}>")
