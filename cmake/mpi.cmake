# The one file that links MPI. It is loaded only under a launcher, so a build with it runs anywhere.
option(NARROWCAST_MPI "Build the MPI module if the library is found" ON)

set(headers ${PROJECT_BINARY_DIR}/layers/mpi)
file(MAKE_DIRECTORY ${headers})
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/backends/mpi ${headers}/mpi SYMBOLIC)
target_include_directories(nc_workers PRIVATE ${headers})

if(NARROWCAST_MPI)
  set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "The C interface is enough")
  find_package(MPI 3 QUIET COMPONENTS CXX)
endif()
if(NARROWCAST_MPI AND MPI_FOUND)
  add_library(mpi_module MODULE ${PROJECT_SOURCE_DIR}/backends/mpi/module.cc)
  target_include_directories(mpi_module PRIVATE ${headers})
  target_link_libraries(mpi_module PRIVATE nc_options MPI::MPI_CXX)
  set_target_properties(mpi_module PROPERTIES PREFIX "" OUTPUT_NAME mpi
    LIBRARY_OUTPUT_DIRECTORY ${provider_folder}/launchers INSTALL_RPATH_USE_LINK_PATH ON)
  foreach(user narrowcast_program _core)
    if(TARGET ${user})
      add_dependencies(${user} mpi_module)
    endif()
  endforeach()
  if(SKBUILD)
    install(TARGETS mpi_module LIBRARY DESTINATION narrowcast/narrowcast-plugins/launchers
      COMPONENT python)
  else()
    install(TARGETS mpi_module
      LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/narrowcast-plugins/launchers)
  endif()
endif()
