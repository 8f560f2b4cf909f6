find_library(CAF_CORE caf_core REQUIRED)
find_library(CAF_IO caf_io REQUIRED)
find_library(CAF_OPENSSL caf_openssl REQUIRED)
troupe_library(system PUBLIC troupe_protocol spdlog::spdlog
                            PRIVATE ${CAF_OPENSSL} ${CAF_IO} ${CAF_CORE} OpenSSL::SSL)
