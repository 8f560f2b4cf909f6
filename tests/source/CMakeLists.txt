# The tests here are pytest's. They run this program, so that each fetch is a process with its own environment.
add_executable(fetch_source fetch_source.cpp)
target_link_libraries(fetch_source PRIVATE troupe_source spdlog::spdlog)
