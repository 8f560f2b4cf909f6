pkg_check_modules(hwy REQUIRED IMPORTED_TARGET GLOBAL libhwy)
troupe_library(cpu PUBLIC troupe_kernels PRIVATE PkgConfig::hwy)
if(TROUPE_SANITIZE)
  # Clang 14 has not instrumented the unrolled kernels after 40 minutes.
  set_source_files_properties(simd.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()
