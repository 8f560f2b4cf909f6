add_executable(gpu_steps)
troupe_sources(gpu_steps)
target_compile_options(gpu_steps PRIVATE -O1)
target_link_libraries(gpu_steps PRIVATE troupe_engine)
