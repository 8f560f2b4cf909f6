troupe_library(kernels PUBLIC Threads::Threads)
troupe_add_folders()
