cmake_minimum_required(VERSION 3.25)
project(Troupe VERSION 0.2.0 LANGUAGES C CXX)

option(TROUPE_CUDA "Build the CUDA back end where the toolkit is installed" ON)
option(TROUPE_JOIN_SOURCES "Compile each folder as one unit, which makes a whole build much faster" ON)
option(TROUPE_TESTS "Build the tests" ON)

include(cmake/Toolchain.cmake)
include(cmake/Sanitizers.cmake)
include(cmake/PrecompiledHeaders.cmake)
include(cmake/PythonPackages.cmake)
include(cmake/Targets.cmake)

troupe_add_folders(kernels runtime schema actors cluster examples bench packaging)

# What `cmake --install` needs, without the tests and the benchmarks.
add_custom_target(product)
foreach(target cluster troupe_client_shared troupe_cuda)
  if(TARGET ${target})
    add_dependencies(product ${target})
  endif()
endforeach()

if(TROUPE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
