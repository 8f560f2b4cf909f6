pkg_check_modules(TOKENIZER_PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
troupe_library(tokenizer PUBLIC troupe_unicode troupe_deadline PRIVATE PkgConfig::TOKENIZER_PCRE2)
