add_library(nc_options INTERFACE)
target_include_directories(nc_options INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(nc_options INTERFACE NARROWCAST_VERSION="${PROJECT_VERSION}")
# A fused multiply-add that the source did not ask for would change bits from target to target.
target_compile_options(nc_options INTERFACE -ffp-contract=off -Wall -Wextra -Wshadow
  $<$<BOOL:${NARROWCAST_WERROR}>:-Werror>)

# A folder's headers are reached through a link in a folder of their own, which this makes. So a
# target can include only the layers that it links.
function(narrowcast_headers path result)
  cmake_path(GET path FILENAME name)
  set(headers ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${headers})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${path} ${headers}/${name} SYMBOLIC)
  set(${result} ${headers} PARENT_SCOPE)
endfunction()

# Makes the library nc_<folder>.
function(narrowcast_layer path)
  cmake_path(GET path FILENAME name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${path}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  narrowcast_headers(${path} headers)
  add_library(nc_${name} STATIC ${sources})
  target_include_directories(nc_${name} PUBLIC ${headers})
  target_link_libraries(nc_${name} PUBLIC nc_options ${ARGN})
endfunction()
