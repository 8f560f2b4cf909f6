#include "runtime/request/token_rules.h"

#include <algorithm>
#include <utility>

namespace troupe {

bool rules_apply_at(const EngineRequest& request, int position) {
  return position - request.prompt_length < request.min_tokens || !request.allowed_tokens.empty() ||
         !request.banned_phrases.empty() || request.guide;
}

void apply_rules(const EngineRequest& request, std::span<const TokenId> drafted, int vocab,
                 std::span<kernels::MaskWord> mask) {
  const auto exists = [vocab](TokenId token) { return token >= 0 && token < vocab; };
  const auto ban = [&](TokenId token) {
    if (exists(token)) mask[token / 32] &= ~(1U << token % 32);
  };
  std::ranges::fill(mask, ~0U);
  if (request.guide) {
    const bool may_end = request.guide->fill(static_cast<int>(drafted.size()), mask);
    for (const TokenId token : request.stop_tokens) {
      ban(token);
      if (may_end && exists(token)) mask[token / 32] |= 1U << token % 32;
    }
  }
  if (!request.allowed_tokens.empty()) {
    std::vector<kernels::MaskWord> allowed(mask.size());
    for (const TokenId token : request.allowed_tokens) {
      if (exists(token)) allowed[token / 32] |= 1U << token % 32;
    }
    std::ranges::transform(mask, allowed, mask.begin(), std::bit_and());
  }
  const std::span answer = std::span(request.tokens).subspan(request.prompt_length);
  const size_t length = answer.size() + drafted.size();
  const auto token_at = [&](size_t place) {
    return place < answer.size() ? answer[place] : drafted[place - answer.size()];
  };
  if (std::cmp_less(length, request.min_tokens)) std::ranges::for_each(request.stop_tokens, ban);
  for (const std::vector<TokenId>& phrase : request.banned_phrases) {
    if (phrase.empty() || phrase.size() > length + 1) continue;
    size_t matched = 1;
    while (matched < phrase.size() && phrase[phrase.size() - 1 - matched] == token_at(length - matched))
      ++matched;
    if (matched == phrase.size()) ban(phrase.back());
  }
  if (vocab % 32 != 0) mask.back() &= (1U << vocab % 32) - 1;
  if (std::ranges::any_of(mask, std::identity())) return;
  throw Error(ErrorKind::invalid,
              fmt::format("{}allowed_token_ids, bad_words and min_tokens together leave no token to choose",
                          request.guide ? "the grammar, the model's vocabulary, its stop tokens, " : ""),
              request.guide ? "" : "allowed_token_ids");
}

}  // namespace troupe
