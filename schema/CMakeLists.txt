find_package(CapnProto REQUIRED)
set(CAPNPC_SRC_PREFIX ${PROJECT_SOURCE_DIR})
set(CAPNPC_OUTPUT_DIR ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${CAPNPC_OUTPUT_DIR})
capnp_generate_cpp(sources headers client.capnp cluster.capnp)

add_library(troupe_schema STATIC ${sources})
target_include_directories(troupe_schema SYSTEM PUBLIC ${CAPNPC_OUTPUT_DIR})
target_link_libraries(troupe_schema PUBLIC CapnProto::capnp)
