# client/ is a project of its own. This target is never built: it tells the linter and editors the flags.
add_library(client_examples OBJECT EXCLUDE_FROM_ALL client/plain.cpp client/with_caf.cpp)
target_link_libraries(client_examples PRIVATE troupe_api)
