# The component "server" of `cmake --install`. actors/client has the component "client".
#
# An installation, a bundle and the build folder have one layout, since the program finds lib/ and share/troupe
# from its own place.

set(docs share/doc/troupe)

install(TARGETS cluster DESTINATION bin COMPONENT server)
configure_file(make-portable ${PROJECT_BINARY_DIR}/share/troupe/make-portable COPYONLY)
install(PROGRAMS make-portable DESTINATION share/troupe COMPONENT server)
install(FILES nodes.yaml DESTINATION share/troupe COMPONENT server)
install(FILES troupe.service DESTINATION lib/systemd/system COMPONENT server)
install(FILES completion/cluster DESTINATION share/bash-completion/completions COMPONENT server)
install(FILES completion/_cluster DESTINATION share/zsh/site-functions COMPONENT server)
install(FILES ../README.md DESTINATION ${docs} COMPONENT server)
install(DIRECTORY ../docs DESTINATION ${docs} COMPONENT server)

# Installs the first file that matches a pattern, for something that is compiled in.
function(troupe_install_licence name)
  file(GLOB found ${ARGN})
  list(POP_FRONT found first)
  if(first)
    install(FILES ${first} DESTINATION ${docs}/licences RENAME ${name} COMPONENT server)
  else()
    install(CODE "message(WARNING \"The licence of ${name} was not found. Add it before you pass this on.\")"
            COMPONENT server)
  endif()
endfunction()

file(GLOB xgrammar ${PROJECT_BINARY_DIR}/xgrammar/xgrammar-*)
troupe_install_licence(xgrammar ${xgrammar}/LICENSE)
troupe_install_licence(xgrammar-notice ${xgrammar}/NOTICE)
troupe_install_licence(dlpack ${xgrammar}/3rdparty/dlpack/LICENSE)
# Its licence is the comment that it begins with.
file(READ ${xgrammar}/3rdparty/picojson/picojson.h picojson LIMIT 4096)
string(REGEX REPLACE "\\*/.*" "*/\n" picojson "${picojson}")
file(CONFIGURE OUTPUT picojson-licence CONTENT "${picojson}" @ONLY)
troupe_install_licence(picojson ${CMAKE_CURRENT_BINARY_DIR}/picojson-licence)

if(TARGET troupe_cuda)
  # It keeps looking for cuBLASLt where the toolkit had it.
  set_target_properties(troupe_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS troupe_cuda DESTINATION lib COMPONENT server)

  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit)
  troupe_install_licence(cuda-runtime
    ${toolkit}/EULA.txt ${toolkit}/dist-info/nvidia_cuda_runtime*/licenses/* /usr/share/doc/cuda-cudart-dev-*/copyright)
  troupe_install_licence(flashinfer ${PROJECT_BINARY_DIR}/flashinfer/*.dist-info/licenses/LICENSE)
  troupe_install_licence(cccl ${CMAKE_CURRENT_SOURCE_DIR}/cccl-notice.txt)
endif()
