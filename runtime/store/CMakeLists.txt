find_package(SQLite3 REQUIRED)
troupe_library(store PUBLIC troupe_adapter troupe_model troupe_policy troupe_text
                     PRIVATE troupe_cpu troupe_source spdlog::spdlog SQLite::SQLite3 utf8proc)
# So that SQLite's header declares its session extension.
target_compile_definitions(troupe_store PRIVATE SQLITE_ENABLE_SESSION)
