# The CUDA back end's own sources, built as plain C++ against the headers in include/.
find_library(BOOST_CONTEXT libboost_context.a REQUIRED)

file(GLOB host_code CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
# This folder has stand-ins for these two.
list(FILTER kernels EXCLUDE REGEX "/paged_attention.cu$")
list(FILTER host_code EXCLUDE REGEX "/nccl_symbol.cpp$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

troupe_library(cuda_emulator PUBLIC troupe_kernels PRIVATE ${BOOST_CONTEXT} SOURCES ${host_code})
target_sources(troupe_cuda_emulator PRIVATE ${kernels})
target_include_directories(troupe_cuda_emulator BEFORE PUBLIC include)
target_compile_options(troupe_cuda_emulator PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)

# Any of Troupe's programs that is copied to emulated/bin finds this module, and so a slow cuda:0.
add_library(troupe_cuda_emulated MODULE ${PROJECT_SOURCE_DIR}/kernels/cuda_module.h)
set_target_properties(troupe_cuda_emulated PROPERTIES
  LINKER_LANGUAGE CXX OUTPUT_NAME troupe_cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated/lib)
target_link_libraries(troupe_cuda_emulated PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,troupe_cuda_emulator>")
target_link_options(troupe_cuda_emulated PRIVATE
  LINKER:-z,nodelete LINKER:--version-script=${PROJECT_SOURCE_DIR}/kernels/cuda/exports.map)
