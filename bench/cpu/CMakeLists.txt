add_executable(cpu_ceilings ceilings.cpp)
target_include_directories(cpu_ceilings PRIVATE .)
target_link_libraries(cpu_ceilings PRIVATE troupe_cpu PkgConfig::hwy fmt::fmt)

# bench/cpu/run installs oneDNN for this program.
find_library(DNNL_LIBRARY dnnl)
if(DNNL_LIBRARY)
  add_executable(onednn_ceiling onednn_ceiling.cpp)
  target_link_libraries(onednn_ceiling PRIVATE ${DNNL_LIBRARY} fmt::fmt)
endif()
