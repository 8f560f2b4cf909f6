#include "runtime/guide/answer_follower.h"

#include <algorithm>
#include <bit>
#include <cctype>

#include "runtime/common/error.h"

namespace troupe {
namespace {

using kernels::MaskWord;
using kernels::TokenId;

// With more tokens to choose from, the answer is in free text.
constexpr size_t kMostChoices = 2048;
// A slow grammar gets short drafts, so that they never bring it to its limit of time.
constexpr auto kLongestLookahead = std::chrono::milliseconds(20);

bool allows(std::span<const MaskWord> mask, TokenId token) {
  return token >= 0 && token / 32 < std::ssize(mask) && (mask[token / 32] >> token % 32 & 1) != 0;
}

// None if there are too many.
std::vector<TokenId> choices_in(std::span<const MaskWord> mask, size_t vocab) {
  std::vector<TokenId> choices;
  for (size_t index = 0; index < mask.size(); ++index) {
    for (MaskWord word = mask[index]; word != 0; word &= word - 1) {
      const size_t token = 32 * index + std::countr_zero(word);
      if (token < vocab) choices.push_back(static_cast<TokenId>(token));
    }
    if (choices.size() > kMostChoices) return {};
  }
  return choices;
}

}  // namespace

void AnswerFollower::accept(TokenId token) {
  if (!matcher_->accept(token)) refuse("the grammar has no place for token {}, which it had allowed", token);
  if (std::ranges::none_of(tokens_[token],
                           [](unsigned char byte) { return byte > 127 || std::isalnum(byte); })) {
    marks_.insert(token);
    mark_after_[last_] = token;
  }
  last_ = token;
}

// Guesses the model's next token. Where the grammar forces the text, a model tends to spell it in the longest
// tokens, and to reuse its earlier marks. After a mark it tends to repeat the mark that followed last time.
std::optional<TokenId> AnswerFollower::likely_token(std::span<const MaskWord> mask, TokenId before) const {
  const std::vector<TokenId> choices = choices_in(mask, tokens_.size());
  if (choices.empty() || matcher_->is_complete()) return std::nullopt;
  if (const auto habit = mark_after_.find(before);
      habit != mark_after_.end() && marks_.contains(before) && allows(mask, habit->second)) {
    return habit->second;
  }

  const auto length = [&](TokenId token) { return tokens_[token].size(); };
  std::string_view forced = tokens_[std::ranges::max(choices, {}, length)];
  for (const TokenId token : choices) {
    const auto [ours, theirs] = std::ranges::mismatch(forced, tokens_[token]);
    if (theirs != tokens_[token].end()) forced = {forced.begin(), ours};
  }
  const auto worth = [&](TokenId token) {
    const bool usual = !forced.empty() && marks_.contains(token);
    return std::pair(usual, usual || forced.starts_with(tokens_[token]) ? length(token) : 0);
  };
  const TokenId best = std::ranges::max(choices, {}, worth);
  return worth(best).second > 0 ? std::optional(best) : std::nullopt;
}

int AnswerFollower::look_ahead(const Lookahead& ahead, std::vector<MaskWord>& rows) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestLookahead;
  int drafted = 0;
  bool on_proposal = true;
  for (TokenId before = last_;; ++drafted) {
    const std::vector<MaskWord>& mask = matcher_->next_mask();
    const size_t row = rows.size();
    rows.insert(rows.end(), {0, matcher_->is_complete() ? 1U : 0U});
    rows.insert(rows.end(), mask.begin(), mask.end());
    if (drafted == ahead.most || std::chrono::steady_clock::now() > deadline) break;
    on_proposal =
        on_proposal && drafted < std::ssize(ahead.proposal) && allows(mask, ahead.proposal[drafted]);
    const std::optional<TokenId> next = on_proposal ? ahead.proposal[drafted] : likely_token(mask, before);
    if (!next || !matcher_->accept(*next)) break;
    rows[row + kDraftTokenAt] = before = *next;
  }
  matcher_->take_back(drafted);
  return drafted;
}

}  // namespace troupe
