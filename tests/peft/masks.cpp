#include "tests/peft/masks.h"

#include <algorithm>
#include <catch2/catch.hpp>
#include <set>

namespace troupe::test {
namespace {

constexpr int kAnswerLength = 12;

std::vector<TokenId> ids_of(const Reply& reply) {
  std::vector<TokenId> ids(reply.tokens.size());
  std::ranges::transform(reply.tokens, ids.begin(), &ScoredToken::token);
  return ids;
}

// The list of the likeliest tokens is the model's own, so a greedy answer has the first that is allowed.
void check_first_allowed(const ScoredToken& chosen, const std::set<TokenId>& banned) {
  const auto first = std::ranges::find_if(
      chosen.top, [&](const TokenLogprob& each) { return !banned.contains(each.token); });
  REQUIRE(first != chosen.top.end());
  CHECK(chosen.token == first->token);
  CHECK(chosen.logprob == first->logprob);
}

// Allows a token that depends on all before it, and only some of the time is it ready when asked.
class TardyGuide final : public Guide {
 public:
  explicit TardyGuide(int misses) : misses_(misses) {}

  static TokenId after(TokenId sum) { return 10 + (7 * sum + 3) % 97; }

  void advance(std::span<const TokenId> tokens, const Lookahead&) override {
    for (const TokenId token : tokens) sum_ += token;
    left_to_miss_ = ++advances_ % 3 == 0 ? 0 : misses_;
  }
  bool wait(std::chrono::steady_clock::time_point) override { return left_to_miss_-- <= 0; }
  std::vector<TokenId> draft() override { return {}; }
  bool fill(int, std::span<kernels::MaskWord> mask) override {
    std::ranges::fill(mask, 0);
    mask[after(sum_) / 32] = 1U << after(sum_) % 32;
    return false;
  }

 private:
  int misses_;
  int left_to_miss_ = 0;
  int advances_ = 0;
  TokenId sum_ = 0;
};

// A late mask costs its request some steps, and changes no answer and no score.
void check_late_masks(Comparison& comparison, const EngineRequest& plain, const std::vector<TokenId>& usual) {
  std::vector<EngineRequest> requests(4, plain);
  for (int i = 0; i < 3; ++i) {
    requests[i].guide = std::make_shared<TardyGuide>(i * i);
    requests[i].max_new_tokens = 40;
  }
  const std::vector<Reply> replies = comparison.serve(requests);
  CHECK(ids_of(replies[3]) == usual);
  for (int i = 0; i < 3; ++i) {
    REQUIRE(replies[i].tokens.size() == 40);
    TokenId sum = 0;
    for (size_t at = 0; at < replies[i].tokens.size(); ++at) {
      const ScoredToken& token = replies[i].tokens[at];
      CHECK(token.token == TardyGuide::after(sum));
      CHECK(token.logprob == Approx(replies[0].tokens[at].logprob).margin(0.1));
      sum += token.token;
    }
  }
}

}  // namespace

void check_masks(const ComparisonSetup& setup) {
  Comparison comparison(setup);
  for (const auto& [adapter, expected] : comparison.answers()) {
    CAPTURE(adapter);
    const EngineRequest plain{.tokens = {5, 6, 7},
                              .max_new_tokens = kAnswerLength,
                              .adapter = adapter,
                              .sampling = {.temperature = 0},
                              .top_logprobs = 5};
    const std::vector<TokenId> usual = ids_of(comparison.serve({plain})[0]);
    const TokenId last = expected.vocab - 1;

    std::vector<EngineRequest> requests(5, plain);
    requests[0].banned_phrases = {{usual[2], usual[3]}};
    requests[1].stop_tokens = {usual[0]};
    requests[1].min_tokens = 4;
    requests[2].allowed_tokens = {31, 32, last};
    requests[2].sampling = {.temperature = 100, .repetition_penalty = 1.5F};
    requests[2].max_new_tokens = 60;
    requests[3].allowed_tokens = {9};
    requests[3].banned_phrases = {{9, 9, 9}};
    const std::vector<Reply> replies = comparison.serve(requests);

    REQUIRE(replies[0].tokens.size() == kAnswerLength);
    CHECK(ids_of(replies[0]) != usual);
    for (int i = 0; i < kAnswerLength; ++i) {
      const bool completes = i > 0 && replies[0].tokens[i - 1].token == usual[2];
      check_first_allowed(replies[0].tokens[i], completes ? std::set{usual[3]} : std::set<TokenId>());
    }
    REQUIRE(replies[1].tokens.size() > 4);
    for (int i = 0; i < 5; ++i)
      check_first_allowed(replies[1].tokens[i], i < 4 ? std::set{usual[0]} : std::set<TokenId>());
    const std::vector<TokenId> drawn = ids_of(replies[2]);
    CHECK(std::set(drawn.begin(), drawn.end()) == std::set{31, 32, last});
    CHECK(ids_of(replies[3]) == std::vector{9, 9});
    CHECK_THAT(replies[3].error ? replies[3].error->what() : "", Catch::Contains("no token to choose"));
    CHECK(ids_of(replies[4]) == usual);
    if (adapter == kBase) check_late_masks(comparison, plain, usual);
  }
}

}  // namespace troupe::test
