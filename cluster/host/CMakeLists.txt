troupe_library(host PUBLIC troupe_config troupe_keys troupe_store troupe_engine PRIVATE troupe_cpu troupe_http_transport spdlog::spdlog)
target_compile_definitions(troupe_host PUBLIC TROUPE_VERSION="${PROJECT_VERSION}")
