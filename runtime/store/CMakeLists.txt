find_package(SQLite3 REQUIRED)
troupe_library(store PUBLIC troupe_adapter troupe_model troupe_text
                     PRIVATE troupe_cpu troupe_source SQLite::SQLite3 utf8proc)
