troupe_library(source PUBLIC troupe_common)
