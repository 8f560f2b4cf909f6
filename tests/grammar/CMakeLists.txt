add_subdirectory(probe)
troupe_test(guides troupe_guide troupe_grammar)
target_compile_definitions(test_guides PRIVATE TROUPE_CLUSTER="$<TARGET_FILE:cluster>")
add_dependencies(test_guides cluster)
