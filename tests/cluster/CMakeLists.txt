troupe_test(cluster troupe_host troupe_keys)
