find_package(CURL REQUIRED)
troupe_library(source PUBLIC troupe_common PRIVATE troupe_adapter troupe_model troupe_text troupe_unicode CURL::libcurl
                      spdlog::spdlog)
