troupe_library(common PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads PRIVATE OpenSSL::Crypto)
