# The client library's public headers, included as <troupe/client.h>.
add_library(troupe_api INTERFACE)
target_include_directories(troupe_api INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
