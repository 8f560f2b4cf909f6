pkg_check_modules(hwy REQUIRED IMPORTED_TARGET GLOBAL libhwy)
troupe_library(cpu PUBLIC troupe_kernels PRIVATE PkgConfig::hwy)
