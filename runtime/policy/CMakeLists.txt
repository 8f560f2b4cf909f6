troupe_library(policy PRIVATE troupe_common)
