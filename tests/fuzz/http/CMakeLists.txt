troupe_fuzzers(http troupe_http spdlog::spdlog)
