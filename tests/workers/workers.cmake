narrowcast_test(workers nc_workers OpenMP::OpenMP_CXX)

# The launcher's options are Open MPI's. It leaks by design, and unloads the code that did.
if(TARGET mpi_module)
  add_dependencies(workers_test mpi_module)
  add_test(NAME workers_under_mpi
    COMMAND ${MPIEXEC_EXECUTABLE} -n 2 --allow-run-as-root --oversubscribe --bind-to none
            $<TARGET_FILE:workers_test> --gtest_filter=World.*)
  set_tests_properties(workers_under_mpi PROPERTIES ENVIRONMENT
    "EXPECTED_RANKS=2;ASAN_OPTIONS=detect_leaks=0")
endif()
