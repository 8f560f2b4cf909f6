add_executable(cpu_ceilings ceilings.cpp)
target_include_directories(cpu_ceilings PRIVATE .)
target_link_libraries(cpu_ceilings PRIVATE troupe_cpu PkgConfig::hwy fmt::fmt)
