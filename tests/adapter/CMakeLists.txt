pkg_check_modules(ZIP REQUIRED IMPORTED_TARGET libzip)
troupe_test(adapter troupe_peft_harness troupe_text PkgConfig::ZIP)
