# Tests that run both under the emulator and on a GPU.
add_library(troupe_cuda_tests OBJECT group_test.cpp)
target_compile_options(troupe_cuda_tests PRIVATE -O0)
target_link_libraries(troupe_cuda_tests PRIVATE troupe_conformance)

troupe_add_folders()
