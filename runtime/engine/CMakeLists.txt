troupe_library(engine
  PUBLIC troupe_adapter troupe_drafts troupe_group troupe_model troupe_memory troupe_policy troupe_request
  PRIVATE troupe_cpu spdlog::spdlog ${CMAKE_DL_LIBS})
