troupe_library(head PUBLIC troupe_system troupe_store)
