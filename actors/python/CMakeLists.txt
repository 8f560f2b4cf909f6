# The Python module `troupe`, in python/ of the build folder. The product doesn't need it.

find_package(Python3 3.11 QUIET COMPONENTS Interpreter Development.Module)
# Python would have to be started with a sanitizer's runtime.
if(NOT Python3_FOUND OR TROUPE_SANITIZE)
  return()
endif()

troupe_unpack(${PROJECT_BINARY_DIR}/nanobind ${CMAKE_CURRENT_SOURCE_DIR}/requirements.txt --only-binary
              "Point pip at an index, or with PIP_FIND_LINKS at a folder, that has it."
              "nanobind/include/*" "nanobind/src/*" "nanobind/ext/*" "*/LICENSE")
set(root ${PROJECT_BINARY_DIR}/nanobind/nanobind)
add_library(nanobind STATIC ${root}/src/nb_combined.cpp)
target_include_directories(nanobind SYSTEM PUBLIC ${root}/include PRIVATE ${root}/ext/robin_map/include)
target_compile_options(nanobind PUBLIC -fvisibility=hidden PRIVATE -w -fno-strict-aliasing)
target_compile_definitions(nanobind PUBLIC NDEBUG)
target_link_libraries(nanobind PUBLIC Python3::Module)

set(package ${PROJECT_BINARY_DIR}/python/troupe)
Python3_add_library(troupe_python MODULE WITH_SOABI)
troupe_sources(troupe_python)
target_link_libraries(troupe_python PRIVATE nanobind troupe_client troupe_schema)
target_link_options(troupe_python PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
set_target_properties(troupe_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/troupe troupe/*.py troupe/*.pyi troupe/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(file IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/troupe/${file} ${package}/${file} SYMBOLIC)
endforeach()
# Where a wheel has the bundle's programs.
file(MAKE_DIRECTORY ${package}/bundle)
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bundle/bin SYMBOLIC)
