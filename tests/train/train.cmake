narrowcast_test(train nc_train OpenMP::OpenMP_CXX)

# The tests of whole training processes are part of cli_test.
set_source_files_properties(cli/checkpoint_test.cc PROPERTIES COMPILE_DEFINITIONS
  "MPIEXEC=\"$<$<TARGET_EXISTS:mpi_module>:${MPIEXEC_EXECUTABLE}>\";HAS_EMULATED=$<TARGET_EXISTS:emulated_plugin>")

# gpu_maca builds the plug-in against the stand-in SDK, and installs it there.
if(TEST gpu_maca AND TARGET mpi_module)
  add_test(NAME two_ranks_on_maca COMMAND cli_test --gtest_filter=TwoRanks.FollowOneOnMaca)
  set_tests_properties(gpu_maca PROPERTIES FIXTURES_SETUP maca_plugin)
  set_tests_properties(two_ranks_on_maca PROPERTIES FIXTURES_REQUIRED maca_plugin ENVIRONMENT
    MACA_PLUGIN_FOLDER=${gpu_folder}/maca/prefix/${CMAKE_INSTALL_LIBDIR}/narrowcast-plugins/devices)
endif()

# With Clang and -DNARROWCAST_FUZZ=ON. Only the layer of the readers is instrumented.
if(NARROWCAST_FUZZ)
  set(fuzz_options -O1 -g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
  target_compile_options(nc_train PRIVATE ${fuzz_options})
  target_link_options(nc_train INTERFACE ${fuzz_options})
  foreach(reader safetensors tokens config)
    add_executable(fuzz_${reader} train/fuzz/readers.cc)
    target_compile_definitions(fuzz_${reader} PRIVATE FUZZED_READER="${reader}")
    target_compile_options(fuzz_${reader} PRIVATE ${fuzz_options})
    target_link_libraries(fuzz_${reader} PRIVATE nc_train -fsanitize=fuzzer)
  endforeach()
endif()
