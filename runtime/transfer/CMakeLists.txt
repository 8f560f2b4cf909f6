pkg_check_modules(UCX REQUIRED IMPORTED_TARGET ucx)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
troupe_library(transfer PUBLIC troupe_common PRIVATE PkgConfig::UCX PkgConfig::XXHASH OpenSSL::Crypto spdlog::spdlog)
