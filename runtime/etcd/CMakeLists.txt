find_package(CURL REQUIRED)
troupe_library(etcd PUBLIC troupe_store PRIVATE CURL::libcurl)
