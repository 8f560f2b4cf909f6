pkg_check_modules(TOKENIZER_PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
find_library(SENTENCEPIECE sentencepiece REQUIRED)
troupe_library(tokenizer PUBLIC troupe_unicode PRIVATE PkgConfig::TOKENIZER_PCRE2 ${SENTENCEPIECE} OpenSSL::Crypto)
