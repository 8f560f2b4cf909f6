find_package(yaml-cpp REQUIRED)
troupe_library(config PUBLIC troupe_common troupe_http troupe_source PRIVATE troupe_store troupe_unicode
                     spdlog::spdlog yaml-cpp)
