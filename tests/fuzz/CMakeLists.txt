# troupe_fuzzers(AREA libraries...): this folder's fuzzers. With TROUPE_FUZZ they make the libFuzzer program
# fuzz_AREA; in any other build, a test that gives each its seeds.
function(troupe_fuzzers area)
  if(TROUPE_FUZZ)
    add_executable(fuzz_${area})
    troupe_sources(fuzz_${area})
    target_link_libraries(fuzz_${area} PRIVATE troupe_fuzz_driver troupe_test_support ${ARGN})
    target_link_options(fuzz_${area} PRIVATE -fsanitize=fuzzer)
  else()
    troupe_test(fuzz_${area} troupe_fuzz_driver ${ARGN})
  endif()
endfunction()

troupe_add_folders()
