find_package(yaml-cpp REQUIRED)
troupe_library(client PUBLIC troupe_api PRIVATE troupe_system troupe_adapter yaml-cpp)
