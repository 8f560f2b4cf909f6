pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
troupe_library(unicode PUBLIC troupe_common PRIVATE PkgConfig::UTF8PROC)
