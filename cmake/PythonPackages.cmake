# troupe_unpack(FOLDER REQUIREMENT KIND ADVICE patterns...): leaves in FOLDER the matching files of the one package that the
# file REQUIREMENT pins. KIND is --only-binary for its wheel, or --no-binary for its source.
function(troupe_unpack folder requirement kind advice)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${requirement})
  file(SHA256 ${requirement} pin)
  if(EXISTS ${folder}/${pin})
    return()
  endif()
  file(STRINGS ${requirement} package REGEX ==)
  string(REGEX REPLACE "==.*" "" package "${package}")
  message(STATUS "Fetching ${package}")
  file(REMOVE_RECURSE ${folder})
  # Debian's Python has pip only inside a virtual environment.
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python3_EXECUTABLE} -m venv ${folder}/venv RESULT_VARIABLE failed)
  if(NOT failed)
    execute_process(
      COMMAND ${folder}/venv/bin/pip download --quiet --disable-pip-version-check --no-deps ${kind} ${package}
              --require-hashes --requirement ${requirement} --dest ${folder}
      RESULT_VARIABLE failed)
  endif()
  if(failed)
    message(FATAL_ERROR "Cannot fetch ${package} with pip. ${advice}")
  endif()
  file(GLOB archive ${folder}/*.whl ${folder}/*.tar.gz)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder} PATTERNS ${ARGN})
  file(REMOVE_RECURSE ${archive} ${folder}/venv)
  file(TOUCH ${folder}/${pin})
endfunction()
