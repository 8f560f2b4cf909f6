find_package(CURL REQUIRED)
troupe_library(load PUBLIC troupe_model PRIVATE troupe_common CURL::libcurl)
