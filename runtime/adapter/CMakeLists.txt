pkg_check_modules(ADAPTER_LIBRARIES REQUIRED IMPORTED_TARGET libpcre2-8 libxxhash libzip)
troupe_library(adapter PUBLIC troupe_model PRIVATE OpenSSL::Crypto PkgConfig::ADAPTER_LIBRARIES)
set_source_files_properties(dora.cpp PROPERTIES COMPILE_OPTIONS -fopenmp-simd)
