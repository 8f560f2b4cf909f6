pkg_check_modules(MODEL_LIBRARIES REQUIRED IMPORTED_TARGET libpcre2-8)
troupe_library(model PUBLIC troupe_kernels troupe_common PRIVATE PkgConfig::MODEL_LIBRARIES)
