# Objects, since nothing refers to a test case and the linker would leave it in an archive.
add_library(troupe_fuzz_driver OBJECT)
troupe_expose_folder(troupe_fuzz_driver)
target_link_libraries(troupe_fuzz_driver PUBLIC troupe_common PRIVATE Catch2::Catch2)
target_compile_options(troupe_fuzz_driver PRIVATE -O0)
troupe_use_headers(troupe_fuzz_driver test)
target_sources(troupe_fuzz_driver PRIVATE driver.cpp)
target_compile_definitions(troupe_fuzz_driver PRIVATE $<$<BOOL:${TROUPE_FUZZ}>:TROUPE_FUZZ>)
