find_package(SQLite3 REQUIRED)
troupe_library(store PUBLIC troupe_model PRIVATE troupe_adapter troupe_cpu troupe_source SQLite::SQLite3 utf8proc)
