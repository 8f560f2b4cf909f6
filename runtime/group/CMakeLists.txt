troupe_library(group PUBLIC troupe_adapter troupe_model)
