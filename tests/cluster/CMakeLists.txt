troupe_test(cluster troupe_doctor troupe_host troupe_keys troupe_client spdlog::spdlog)
