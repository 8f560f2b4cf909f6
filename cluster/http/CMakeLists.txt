add_subdirectory(transport)
find_package(prometheus-cpp REQUIRED CONFIG)

troupe_library(http PUBLIC troupe_api troupe_common troupe_http_transport troupe_tenancy
  PRIVATE troupe_adapter troupe_grammar prometheus-cpp::core spdlog::spdlog
  SOURCES routes/*.cpp)
target_compile_definitions(troupe_http PRIVATE TROUPE_VERSION="${PROJECT_VERSION}")

# The page and the OpenAPI document are part of the binary.
file(GLOB assets CONFIGURE_DEPENDS assets/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${assets})
foreach(asset IN LISTS assets)
  cmake_path(GET asset FILENAME name)
  file(READ ${asset} text)
  string(APPEND entries "  if (name == \"${name}\") return R\"asset(${text})asset\";\n")
endforeach()
configure_file(assets.cpp.in assets.cpp @ONLY)
target_sources(troupe_http PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/assets.cpp)
