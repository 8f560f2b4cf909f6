troupe_test(cuda_gpu troupe_conformance troupe_cuda_tests troupe_engine)
if(TARGET troupe_cuda)
  add_dependencies(test_cuda_gpu troupe_cuda)
endif()
