# A project of its own, built against the installed library; see docs/client.md.
cmake_minimum_required(VERSION 3.25)
project(TroupeClientExamples LANGUAGES CXX)

find_package(Troupe 0.1 REQUIRED)

add_executable(plain plain.cpp)
target_link_libraries(plain PRIVATE troupe::client)

find_library(CAF_CORE caf_core)
if(CAF_CORE)
  add_executable(with_caf with_caf.cpp)
  target_link_libraries(with_caf PRIVATE troupe::client ${CAF_CORE})
endif()
