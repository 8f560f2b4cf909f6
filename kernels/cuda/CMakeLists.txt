# The list that scripts/kernel-resources reads. It must not outlive the build that it describes.
set(usage_list ${CMAKE_CURRENT_BINARY_DIR}/objects.txt)
file(REMOVE ${usage_list})

if(NOT TROUPE_CUDA)
  return()
endif()
find_package(CUDAToolkit 12.4 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "No CUDA toolkit of version 12.4 or later was found: building for the CPU only")
  return()
endif()

# Code for sm_80 also runs on sm_86 and sm_89. GPUs after sm_90 compile the PTX when they first load it.
set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The GPU architectures to build for")
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
enable_language(CUDA)
# Debian 12's CMake, 3.25.1, is one release too old to know the flag.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
include(flashinfer.cmake)

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
add_library(troupe_cuda MODULE ${kernels})
troupe_sources(troupe_cuda)
set_target_properties(troupe_cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
set_property(TARGET troupe_cuda PROPERTY
  CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_SOURCE_DIR}/keep-resource-usage ${CMAKE_CUDA_COMPILER_LAUNCHER})
target_compile_options(troupe_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo;--resource-usage;--Werror=cross-execution-space-call>")
file(GENERATE OUTPUT ${usage_list} CONTENT "$<JOIN:$<FILTER:$<TARGET_OBJECTS:troupe_cuda>,INCLUDE,[.]cu[.]o$>,\n>\n")
set_source_files_properties(paged_attention.cu PROPERTIES INCLUDE_DIRECTORIES "${FLASHINFER_INCLUDES}")
target_link_libraries(troupe_cuda PRIVATE troupe_kernels CUDA::cublasLt CUDA::cudart_static ${CMAKE_DL_LIBS})
# Pinned memory may outlive its back end, and is freed by the module's code.
target_link_options(troupe_cuda PRIVATE
  LINKER:-z,nodelete LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
