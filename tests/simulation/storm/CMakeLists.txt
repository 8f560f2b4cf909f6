find_package(SQLite3 REQUIRED)
troupe_library(storm PUBLIC troupe_simulated_cluster PRIVATE SQLite::SQLite3)
target_compile_options(troupe_storm PRIVATE -O1)
troupe_use_headers(troupe_storm optimised)
