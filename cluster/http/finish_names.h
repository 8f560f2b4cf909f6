#pragma once

#include "troupe/generation.h"

namespace troupe::http {

// Whether the answer was ended from outside, perhaps in the middle of something.
inline bool was_cut(const client::Finish& finish) {
  return finish.reason == client::FinishReason::length || finish.reason == client::FinishReason::aborted;
}

// As vLLM spells it.
inline const char* reason_of(const client::Finish& finish) {
  if (finish.reason == client::FinishReason::aborted) return "abort";
  return was_cut(finish) ? "length" : "stop";
}

}  // namespace troupe::http
