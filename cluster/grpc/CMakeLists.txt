find_package(Protobuf REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++)

set(generated ${PROJECT_BINARY_DIR}/generated/triton)
file(MAKE_DIRECTORY ${generated})
add_custom_command(OUTPUT ${generated}/triton.pb.h ${generated}/triton.pb.cc DEPENDS triton.proto
  COMMAND protobuf::protoc --cpp_out=${generated} --proto_path=${CMAKE_CURRENT_SOURCE_DIR} triton.proto)
add_library(troupe_triton_messages STATIC ${generated}/triton.pb.cc)
target_include_directories(troupe_triton_messages SYSTEM PUBLIC ${generated})
target_link_libraries(troupe_triton_messages PUBLIC protobuf::libprotobuf-lite)

troupe_library(grpc PUBLIC troupe_config PRIVATE troupe_host troupe_triton_messages PkgConfig::GRPC spdlog::spdlog)
