#include "runtime/engine/delivery.h"

#include <cmath>

namespace troupe {
namespace {

// `update.tokens` are the draft's accepted tokens, and then one that the step chose beyond them.
void credit_draft(const Draft& draft, RequestUpdate& update) {
  const auto agreed = std::ranges::mismatch(update.tokens, draft.predicted, {}, &ScoredToken::token).in1;
  for (auto token = update.tokens.begin(); token != update.tokens.end(); ++token) {
    token->drafted = token + 1 != update.tokens.end();
    token->predicted = token < agreed;
  }
  const auto tried = std::ranges::mismatch(draft.tokens, draft.predicted).in1 - draft.tokens.begin();
  update.rejected_predictions =
      static_cast<int>(std::max<ptrdiff_t>(tried - (agreed - update.tokens.begin()), 0));
}

}  // namespace

bool is_finite(const kernels::SampleResult& result) {
  return std::isfinite(result.chosen.logprob) &&
         std::ranges::all_of(result.values, [](float value) { return std::isfinite(value); });
}

std::span<const kernels::SampleResult> verified_results(const Work& work,
                                                        std::span<const kernels::SampleResult> results) {
  if (work.draft.size() == 0) return results;
  // A row that fails is left to the next step, so that the tokens before it are delivered first.
  size_t count = 1;
  while (count < results.size() && results[count - 1].chosen.token == work.draft.tokens[count - 1] &&
         is_finite(results[count])) {
    ++count;
  }
  return results.first(count);
}

RequestUpdate take_results(const Work& work, std::span<const kernels::SampleResult> results) {
  Sequence& sequence = *work.sequence;
  EngineRequest& request = sequence.request;
  if (std::exchange(sequence.verifying, false)) sequence.launched = work.computed_with(results.size());

  RequestUpdate update{.id = request.id, .cached_tokens = *sequence.cached_tokens};
  if (sequence.pools()) {
    update.values = results.front().values;
    update.finish = FinishReason::length;
    return update;
  }
  for (const kernels::SampleResult& result : results) {
    const int position = sequence.next_to_deliver++;
    const TokenId token = result.chosen.token;
    update.tokens.push_back({.position = position,
                             .token = token,
                             .logprob = result.chosen.logprob,
                             .top = result.top,
                             .rank = result.rank});
    // A resumed request's earlier output was delivered by an earlier attempt.
    if (sequence.next_to_deliver == request.prompt_length) sequence.next_to_deliver = sequence.known();
    if (position < request.prompt_length) continue;

    request.tokens.push_back(token);
    sequence.history.add_generated(token);
    // If a later step has already taken this token as its input, pending_row is that step's, and stays.
    if (sequence.launched < sequence.known()) sequence.pending_row.reset();
    if (std::ranges::count(request.stop_tokens, token) > 0) update.finish = FinishReason::stop_token;
  }
  if (update.finish == FinishReason::none && sequence.next_to_deliver == sequence.end)
    update.finish = FinishReason::length;
  if (work.draft.size() > 0) credit_draft(work.draft, update);
  return update;
}

}  // namespace troupe
