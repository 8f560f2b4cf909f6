find_package(yaml-cpp REQUIRED)
set(needs troupe_system troupe_adapter yaml-cpp)
troupe_library(client PUBLIC troupe_api PRIVATE ${needs})

# The same for other programs: find_package(Troupe), troupe::client.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
add_library(troupe_client_shared SHARED $<TARGET_OBJECTS:troupe_client>)
target_link_libraries(troupe_client_shared PRIVATE ${needs})
target_link_options(troupe_client_shared PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
# A sanitizer's runtime comes with the program.
if(NOT TROUPE_SANITIZE)
  target_link_options(troupe_client_shared PRIVATE LINKER:--no-undefined)
endif()
target_compile_features(troupe_client_shared INTERFACE cxx_std_20)
set_target_properties(troupe_client_shared PROPERTIES OUTPUT_NAME troupe_client EXPORT_NAME client LINKER_LANGUAGE CXX
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Troupe)
# Source written for an earlier release compiles. A binary keeps to the library of its own release, by the soname.
write_basic_package_version_file(TroupeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS troupe_client_shared EXPORT Troupe LIBRARY COMPONENT client INCLUDES DESTINATION include)
install(DIRECTORY ../api/troupe DESTINATION include COMPONENT client)
install(EXPORT Troupe FILE TroupeConfig.cmake NAMESPACE troupe:: DESTINATION ${package} COMPONENT client)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/TroupeConfigVersion.cmake DESTINATION ${package} COMPONENT client)
