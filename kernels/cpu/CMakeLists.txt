pkg_check_modules(hwy REQUIRED IMPORTED_TARGET GLOBAL libhwy)
troupe_library(cpu PUBLIC troupe_kernels PRIVATE PkgConfig::hwy)
if(TROUPE_FUZZ)
  # Instrumenting the unrolled kernels takes many minutes. The asan preset does that.
  set_source_files_properties(simd.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()
