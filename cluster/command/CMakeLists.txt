file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(cluster ${sources})
troupe_expose_folder(cluster)
target_link_libraries(cluster PRIVATE
  troupe_adapter troupe_keys troupe_launch troupe_load troupe_node_process troupe_source troupe_text
  troupe_arguments spdlog::spdlog)

# A bundle keeps its libraries in ../lib. The older kind of search path also applies to their own libraries.
set_target_properties(cluster PROPERTIES BUILD_RPATH "$ORIGIN/../lib" BUILD_RPATH_USE_ORIGIN ON)
target_link_options(cluster PRIVATE LINKER:--disable-new-dtags)
