#pragma once

// The sources that need no second model.

#include <memory>

#include "runtime/drafts/match_index.h"
#include "runtime/request/draft_source.h"
#include "runtime/request/guide.h"

namespace troupe {

// What the client expects the answer to be. After an edit it finds its place again.
std::unique_ptr<DraftSource> prediction_source(std::span<const kernels::TokenId> prediction,
                                               int prompt_length);
// The request's own prompt and answer.
std::unique_ptr<DraftSource> own_text_source();
// Other answers, which may change meanwhile.
std::unique_ptr<DraftSource> earlier_answers_source(std::shared_ptr<const MatchIndex> answers,
                                                    int prompt_length);
// What a guide has found by looking ahead. The guide must be ready, and outlive it.
std::unique_ptr<DraftSource> grammar_source(Guide& guide);

}  // namespace troupe
