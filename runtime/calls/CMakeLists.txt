troupe_library(calls PUBLIC troupe_common)
