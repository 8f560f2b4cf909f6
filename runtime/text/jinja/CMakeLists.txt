troupe_library(jinja PUBLIC troupe_unicode)
