#pragma once
// What a request's min_tokens, allowed tokens and banned phrases leave to choose from.

#include <span>

#include "runtime/request/request.h"

namespace troupe {

// Whether they may rule out a token at this position.
bool rules_apply_at(const EngineRequest& request, int position);

// Clears the bits of the tokens that may not follow the request's. Returns whether any is left.
bool apply_rules(const EngineRequest& request, int vocab, std::span<kernels::MaskWord> mask);

}  // namespace troupe
