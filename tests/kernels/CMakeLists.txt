# Tests that any back end must pass. A program links them and defines backends_under_test().
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(troupe_conformance OBJECT ${sources})
troupe_expose_folder(troupe_conformance)
target_link_libraries(troupe_conformance PUBLIC troupe_kernels Catch2::Catch2)
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
set_source_files_properties(${tests} rig.cpp plain_model.cpp PROPERTIES COMPILE_OPTIONS -O0)

troupe_add_folders()
