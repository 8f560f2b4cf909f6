troupe_test(cuda_gpu troupe_conformance troupe_cuda_tests troupe_engine)
# It asks Catch2 for more than the precompiled header has.
set_target_properties(test_cuda_gpu PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
if(TARGET troupe_cuda)
  add_dependencies(test_cuda_gpu troupe_cuda)
endif()
