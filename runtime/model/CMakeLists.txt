troupe_library(model PUBLIC troupe_kernels troupe_common)
