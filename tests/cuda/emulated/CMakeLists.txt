troupe_test(cuda_emulated troupe_conformance troupe_cuda_tests troupe_cuda_emulator)

set(emulated_peft ${PROJECT_BINARY_DIR}/emulated/bin/test_peft)
add_custom_target(emulated_peft ALL
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:test_peft> ${emulated_peft})
add_dependencies(emulated_peft test_peft troupe_cuda_emulated)
add_test(NAME cuda_emulated_peft COMMAND ${emulated_peft} "every model*")
add_test(NAME cuda_emulated_peft_rest COMMAND ${emulated_peft} "the base and ranks*,[masks],[drafts],[long],[outputs],[shards]")
# Their cost makes them start first.
set_tests_properties(cuda_emulated_peft cuda_emulated_peft_rest PROPERTIES
  ENVIRONMENT TROUPE_TEST_DEVICE=cuda:0 TIMEOUT 900 COST 100)
