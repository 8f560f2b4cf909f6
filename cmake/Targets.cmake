# Adds those of the folders that have a CMakeLists.txt; with no arguments, every subfolder.
function(troupe_add_folders)
  set(folders ${ARGN})
  if(NOT folders)
    set(folders "*")
  endif()
  foreach(folder IN LISTS folders)
    file(GLOB lists CONFIGURE_DEPENDS ${folder}/CMakeLists.txt)
    foreach(list IN LISTS lists)
      cmake_path(GET list PARENT_PATH found)
      add_subdirectory(${found})
    endforeach()
  endforeach()
endfunction()

# Lets a target's users include this folder, and only this one, by its path from the root.
# The root is on nobody's include path, so an include that crosses the layers fails to build.
function(troupe_expose_folder target)
  cmake_path(RELATIVE_PATH CMAKE_CURRENT_SOURCE_DIR BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE folder)
  set(root ${PROJECT_BINARY_DIR}/include/${target})
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY ${root}/${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${root}>)
endfunction()

# Gives a target this folder's sources, and any that match the patterns, and exposes the folder.
#
# They are compiled as one unit, since library headers take most of a file's time; names in anonymous
# namespaces must therefore be unique within it. CMake's own unity build would write absolute paths, with
# which checkouts can't share a cache.
function(troupe_sources target)
  troupe_expose_folder(${target})
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ${ARGN})
  foreach(source IN LISTS sources)
    # Highway includes such a file again for each instruction set.
    file(STRINGS ${source} alone REGEX HWY_TARGET_INCLUDE)
    if(alone OR NOT TROUPE_JOIN_SOURCES)
      target_sources(${target} PRIVATE ${source})
    else()
      cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      string(APPEND includes "#include \"${source}\"\n")
    endif()
  endforeach()
  if(includes)
    file(CONFIGURE OUTPUT joined.cpp CONTENT "${includes}")
    target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/joined.cpp)
  endif()
endfunction()

# troupe_library(NAME [PUBLIC libraries] [PRIVATE libraries] [SOURCES patterns]): makes troupe_NAME.
# TROUPE_HEADERS, if a folder above has set it, names its precompiled headers.
function(troupe_library name)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE;SOURCES" ${ARGN})
  add_library(troupe_${name} STATIC)
  troupe_sources(troupe_${name} ${ARG_SOURCES})
  troupe_guide_fuzzers(troupe_${name})
  target_link_libraries(troupe_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  if(TROUPE_HEADERS)
    troupe_use_headers(troupe_${name} ${TROUPE_HEADERS})
  endif()
endfunction()

# troupe_test(NAME libraries...): test_NAME, a Catch2 program from this folder's sources.
# Tests are not optimised, which halves their build time. Exit status 77 shows as skipped.
function(troupe_test name)
  add_executable(test_${name})
  troupe_sources(test_${name})
  target_compile_options(test_${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  target_link_libraries(test_${name} PRIVATE troupe_test_support ${ARGN})
  troupe_use_headers(test_${name} test)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()
