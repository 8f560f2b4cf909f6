# The library headers that nearly every folder reads are parsed once. GCC takes a precompiled header only under
# the options that made it, so there is one set for the product and one for tests.

set(TROUPE_COMMON_HEADERS
  <algorithm> <atomic> <chrono> <cmath> <condition_variable> <deque> <filesystem> <fstream> <functional> <future>
  <list> <map> <memory> <mutex> <optional> <random> <set> <span> <string> <thread> <unordered_map> <variant> <vector>
  <fmt/format.h> <nlohmann/json.hpp>)

# troupe_headers(NAME OPTIMISATION [more headers]): a set that troupe_use_headers can name.
function(troupe_headers name optimisation)
  file(CONFIGURE OUTPUT ${name}_headers.cpp CONTENT "")
  add_library(troupe_${name}_headers OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${name}_headers.cpp)
  target_compile_options(troupe_${name}_headers PRIVATE ${optimisation})
  target_link_libraries(troupe_${name}_headers PRIVATE fmt::fmt)
  target_precompile_headers(troupe_${name}_headers PRIVATE ${TROUPE_COMMON_HEADERS} ${ARGN})
endfunction()

function(troupe_use_headers target name)
  target_precompile_headers(${target} REUSE_FROM troupe_${name}_headers)
  # A program would be compiled with -fPIE.
  target_compile_options(${target} PRIVATE -fPIC)
  target_link_libraries(${target} PRIVATE fmt::fmt)
endfunction()

# Clang, which builds with the sanitizers, is stricter about options than the two sets allow for.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU OR NOT CMAKE_BUILD_TYPE STREQUAL Release)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()
troupe_headers(optimised -O2)
troupe_headers(test -O0 <catch2/catch.hpp>)
