pkg_check_modules(ADAPTER_LIBRARIES REQUIRED IMPORTED_TARGET libxxhash libzip)
troupe_library(adapter PUBLIC troupe_model PRIVATE PkgConfig::ADAPTER_LIBRARIES)
# Clang warns that it can't vectorise loops under a sanitizer.
target_compile_options(troupe_adapter PRIVATE -fopenmp-simd $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
