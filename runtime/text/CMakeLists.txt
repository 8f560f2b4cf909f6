troupe_library(text PUBLIC troupe_common)
