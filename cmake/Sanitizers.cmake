set(TROUPE_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")
option(TROUPE_FUZZ "Build the fuzzers; needs Clang" OFF)

if(TROUPE_SANITIZE)
  add_compile_options(-fsanitize=${TROUPE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
  add_link_options(-fsanitize=${TROUPE_SANITIZE})
endif()
if(TROUPE_SANITIZE STREQUAL "thread")
  add_compile_options(-fsanitize-ignorelist=${CMAKE_CURRENT_LIST_DIR}/tsan-ignore.txt)
endif()

# Only parsers guide the fuzzers: counting the kernels' branches would slow every run and lead nowhere.
function(troupe_guide_fuzzers target)
  if(TROUPE_FUZZ AND CMAKE_CURRENT_SOURCE_DIR MATCHES "/(runtime/(common|text|model|adapter|grammar|calls)|cluster/http)(/[a-z]+)?$")
    target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
  endif()
endfunction()
