add_executable(bench_store main.cpp)
target_link_libraries(bench_store PRIVATE troupe_store)
