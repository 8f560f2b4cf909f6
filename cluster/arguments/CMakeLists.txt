find_package(CLI11 REQUIRED)
troupe_library(arguments PRIVATE troupe_common CLI11::CLI11)
