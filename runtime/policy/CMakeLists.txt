troupe_library(policy)
