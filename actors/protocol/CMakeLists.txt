find_package(Boost 1.81 REQUIRED)
troupe_library(protocol PUBLIC troupe_api troupe_common troupe_policy troupe_transfer PRIVATE troupe_schema Boost::headers)
