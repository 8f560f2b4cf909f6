troupe_library(deputy PUBLIC troupe_head troupe_etcd)
