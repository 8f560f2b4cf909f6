find_package(Boost 1.81 REQUIRED CONFIG)
troupe_library(http_transport PUBLIC troupe_policy PRIVATE troupe_common Boost::headers OpenSSL::SSL spdlog::spdlog)
