# XGrammar's C++ core. Its own CMake files would bring in Python.

troupe_unpack(${PROJECT_BINARY_DIR}/xgrammar ${CMAKE_CURRENT_SOURCE_DIR}/requirements.txt --no-binary
              "Point pip at an index, or with PIP_FIND_LINKS at a folder, that has it and what its pyproject.toml requires."
              "*/cpp/*" "*/include/*" "*/3rdparty/picojson/*" "*/LICENSE" "*/NOTICE")
file(GLOB root ${PROJECT_BINARY_DIR}/xgrammar/xgrammar-*)
file(GLOB sources ${root}/cpp/*.cc ${root}/cpp/support/*.cc ${root}/cpp/converter_ext/*.cc)

add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)
target_include_directories(xgrammar SYSTEM PUBLIC ${root}/include ${root}/3rdparty/dlpack/include ${root}/3rdparty/picojson)
# runtime/guide/matcher.cpp takes its errors and warnings.
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w)

# These are seldom or never run, so they get a quicker build. Not -O0, since the linker shares their templates with the rest.
list(FILTER sources INCLUDE REGEX "(_converter|_printer|testing|converter_ext/.*).cc$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O1)
