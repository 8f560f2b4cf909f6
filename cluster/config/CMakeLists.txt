find_package(yaml-cpp REQUIRED)
troupe_library(config PUBLIC troupe_common troupe_http PRIVATE troupe_source troupe_store yaml-cpp)
