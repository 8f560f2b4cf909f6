troupe_library(keys PUBLIC troupe_config troupe_store PRIVATE OpenSSL::SSL)
