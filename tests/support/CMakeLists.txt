troupe_library(test_support PUBLIC Catch2::Catch2WithMain troupe_common troupe_request)
target_compile_definitions(troupe_test_support PRIVATE TROUPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
