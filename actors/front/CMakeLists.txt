troupe_library(front PUBLIC troupe_system troupe_text PRIVATE troupe_worker)
