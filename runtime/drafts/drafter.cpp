#include "runtime/drafts/drafter.h"

#include <algorithm>
#include <utility>

#include "runtime/drafts/sources.h"

namespace troupe {
namespace {

// A grammar may force a text, but the model may spell it in other tokens. So forced tokens are only as likely
// as those after a match of this length.
constexpr int kWorthOfGrammar = 9;

float expected_tokens(const Chances& chances) {
  float sum = 0;
  float all_right = 1;
  for (const float chance : chances) sum += all_right *= chance;
  return sum;
}

}  // namespace

void Draft::keep_first(int count) {
  tokens.resize(std::clamp(count, 0, size()));
  chances.resize(tokens.size());
}

Drafter::Drafter(const EngineRequest& request, const AnswerMemory& memory) : request_(request) {
  if (!request.prediction.empty())
    guessers_.push_back({prediction_source(request.prediction, request.prompt_length)});
  if (request.draft_source) guessers_.push_back({request.draft_source});
  guessers_.push_back({own_text_source()});
  if (std::shared_ptr<const MatchIndex> answers = memory.answers_for(request))
    guessers_.push_back({earlier_answers_source(std::move(answers), request.prompt_length)});
  if (request.guide) grammar_.source = grammar_source(*request.guide);
}

Chances Drafter::Guesser::chances() const {
  Chances all(last.tokens.size());
  for (int i = 0; i < std::ssize(all); ++i)
    all[i] = last.chance.value_or(acceptance.chance(last.matched + i));
  return all;
}

void Drafter::learn(Guesser& guesser) const {
  const Proposal last = std::exchange(guesser.last, {});
  for (int i = 0; i < std::ssize(last.tokens) && guesser.position + i < request_.tokens.size(); ++i) {
    const bool right = last.tokens[i] == request_.tokens[guesser.position + i];
    guesser.acceptance.observe(last.matched + i, right);
    if (!right) break;
  }
}

void Drafter::ask(Guesser& guesser, int most) const {
  guesser.position = request_.tokens.size();
  if (most > 0) guesser.last = guesser.source->propose(request_.tokens, most);
}

Draft Drafter::propose(int most) {
  learn(grammar_);
  Draft best;
  for (Guesser& guesser : guessers_) {
    learn(guesser);
    // A step yields one token beyond its draft. Asking for one more shows whether that was predicted too.
    ask(guesser, most > 0 ? most + 1 : 0);
    Chances chances = guesser.chances();
    if (expected_tokens(chances) > expected_tokens(best.chances))
      best = {guesser.last.tokens, std::move(chances)};
  }
  best.keep_first(most);
  if (!request_.prediction.empty()) best.predicted = guessers_.front().last.tokens;
  return best;
}

Chances Drafter::chances_of_grammar(int count) const {
  Chances chances(count);
  for (int i = 0; i < count; ++i) chances[i] = grammar_.acceptance.chance(kWorthOfGrammar + i);
  return chances;
}

Draft Drafter::follow_grammar(Draft proposed, int most) {
  grammar_.last = {};
  ask(grammar_, most);
  std::vector<TokenId>& forced = grammar_.last.tokens;
  const auto kept = std::ranges::mismatch(forced, proposed.tokens).in1 - forced.begin();
  proposed.keep_first(static_cast<int>(kept));
  // The grammar's rate of acceptance counts only the tokens that it has added to the proposal.
  forced.erase(forced.begin(), forced.begin() + kept);
  grammar_.position += kept;
  grammar_.last.matched = kWorthOfGrammar;
  proposed.tokens.insert(proposed.tokens.end(), forced.begin(), forced.end());
  for (const float chance : grammar_.chances()) proposed.chances.push_back(chance);
  return proposed;
}

}  // namespace troupe
