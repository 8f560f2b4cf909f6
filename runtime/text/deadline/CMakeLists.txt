troupe_library(deadline)
