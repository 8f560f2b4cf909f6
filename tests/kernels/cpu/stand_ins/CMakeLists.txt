troupe_library(cpu_stand_ins PUBLIC troupe_cpu PRIVATE PkgConfig::hwy)
# Highway's plainest target has one lane, which would hide a wrong lane's index.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(troupe_cpu_stand_ins PRIVATE -march=haswell -maes)
endif()
