# Unpacks FlashInfer's headers and licence from its wheel into the build folder, and lists the headers in FLASHINFER_INCLUDES.
# The wheel also holds the CCCL that they need, which is newer than the toolkit's.

set(FLASHINFER_REQUIREMENT ${CMAKE_CURRENT_LIST_DIR}/requirements.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${FLASHINFER_REQUIREMENT})
file(SHA256 ${FLASHINFER_REQUIREMENT} pin)
set(folder ${PROJECT_BINARY_DIR}/flashinfer)
set(headers include cccl/libcudacxx/include cccl/cub cccl/thrust)
list(TRANSFORM headers PREPEND flashinfer/data/)

file(GLOB licence ${folder}/*.dist-info/licenses/LICENSE)
if(NOT EXISTS ${folder}/${pin} OR NOT licence)
  message(STATUS "Fetching FlashInfer's headers")
  file(REMOVE_RECURSE ${folder})
  # Debian's Python has pip only inside a virtual environment.
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python3_EXECUTABLE} -m venv ${folder}/venv RESULT_VARIABLE failed)
  if(NOT failed)
    execute_process(
      COMMAND ${folder}/venv/bin/pip download --quiet --disable-pip-version-check --no-deps --only-binary :all:
              --require-hashes --requirement ${FLASHINFER_REQUIREMENT} --dest ${folder}
      RESULT_VARIABLE failed)
  endif()
  if(failed)
    message(FATAL_ERROR "Cannot fetch FlashInfer with pip. To build without CUDA, pass -DTROUPE_CUDA=OFF.")
  endif()
  file(GLOB wheel ${folder}/*.whl)
  list(TRANSFORM headers APPEND "/*" OUTPUT_VARIABLE patterns)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS ${patterns} "*.dist-info/licenses/*")
  file(REMOVE_RECURSE ${wheel} ${folder}/venv)
  file(TOUCH ${folder}/${pin})
endif()
list(TRANSFORM headers PREPEND ${folder}/ OUTPUT_VARIABLE FLASHINFER_INCLUDES)
