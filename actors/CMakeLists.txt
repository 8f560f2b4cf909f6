# troupe_library with the folder's sources joined into one unit, since the messages' variants cost about ten
# seconds in each. CMake's own unity build writes absolute paths, with which checkouts can't share a cache.
function(troupe_actor_library name)
  troupe_library(${name} ${ARGN})
  file(GLOB sources RELATIVE ${PROJECT_SOURCE_DIR} *.cpp)
  list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n")
  string(JOIN "" includes ${sources})
  file(CONFIGURE OUTPUT joined.cpp CONTENT "${includes}")
  set_target_properties(troupe_${name} PROPERTIES SOURCES ${CMAKE_CURRENT_BINARY_DIR}/joined.cpp)
endfunction()

troupe_add_folders()
