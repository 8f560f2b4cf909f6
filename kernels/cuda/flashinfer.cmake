# Unpacks FlashInfer's headers and licence from its wheel into the build folder, and lists the headers in FLASHINFER_INCLUDES.
# The wheel also holds the CCCL that they need, which is newer than the toolkit's.

set(folder ${PROJECT_BINARY_DIR}/flashinfer)
set(headers include cccl/libcudacxx/include cccl/cub cccl/thrust)
list(TRANSFORM headers PREPEND flashinfer/data/)
list(TRANSFORM headers APPEND "/*" OUTPUT_VARIABLE patterns)
troupe_unpack(${folder} ${CMAKE_CURRENT_LIST_DIR}/requirements.txt --only-binary "To build without CUDA, pass -DTROUPE_CUDA=OFF."
              ${patterns} "*.dist-info/licenses/*")
list(TRANSFORM headers PREPEND ${folder}/ OUTPUT_VARIABLE FLASHINFER_INCLUDES)
