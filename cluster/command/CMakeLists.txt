find_package(CURL REQUIRED)
troupe_library(command PRIVATE troupe_adapter troupe_arguments troupe_doctor troupe_guide troupe_keys troupe_launch
                     troupe_load troupe_node_process troupe_text CURL::libcurl spdlog::spdlog)
add_executable(cluster $<TARGET_OBJECTS:troupe_command>)
target_link_libraries(cluster PRIVATE troupe_command)

# A bundle keeps its libraries in ../lib. The older kind of search path also applies to their own libraries.
set_target_properties(cluster PROPERTIES INSTALL_RPATH "$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON
                      BUILD_WITH_INSTALL_RPATH ON)
target_link_options(cluster PRIVATE LINKER:--disable-new-dtags)
