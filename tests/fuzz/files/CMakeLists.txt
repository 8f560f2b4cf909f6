pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
troupe_fuzzers(files troupe_adapter PkgConfig::XXHASH)
