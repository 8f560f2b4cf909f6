troupe_library(node_process PUBLIC troupe_host PRIVATE troupe_etcd troupe_keys troupe_node troupe_protocol troupe_source spdlog::spdlog)
