troupe_library(tenancy PUBLIC troupe_api troupe_common PRIVATE OpenSSL::Crypto)
