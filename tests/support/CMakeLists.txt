troupe_library(test_support PUBLIC Catch2::Catch2WithMain troupe_common troupe_request)
# For sites.h, whose users link the models themselves.
target_include_directories(troupe_test_support PRIVATE $<TARGET_PROPERTY:troupe_model,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(troupe_test_support PRIVATE TROUPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
