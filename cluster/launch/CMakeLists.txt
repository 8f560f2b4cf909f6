troupe_library(launch PUBLIC troupe_host troupe_client PRIVATE troupe_etcd troupe_keys troupe_source spdlog::spdlog)
