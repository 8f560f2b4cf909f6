# Tests that run both under the emulator and on a GPU.
add_library(troupe_cuda_tests OBJECT backend_test.cpp group_test.cpp)
troupe_expose_folder(troupe_cuda_tests)
target_compile_options(troupe_cuda_tests PRIVATE -O0)
troupe_use_headers(troupe_cuda_tests test)
target_link_libraries(troupe_cuda_tests PRIVATE troupe_conformance)

add_test(NAME cuda_spills COMMAND ${PROJECT_SOURCE_DIR}/scripts/kernel-resources ${PROJECT_BINARY_DIR})
set_tests_properties(cuda_spills PROPERTIES SKIP_RETURN_CODE 77)

troupe_add_folders()
