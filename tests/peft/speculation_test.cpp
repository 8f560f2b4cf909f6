// Drafts change no answer.

#include <rapidcheck.h>

#include <catch2/catch.hpp>

#include "tests/peft/harness/comparison.h"
#include "tests/support/random_drafts.h"

namespace troupe::test {
namespace {

int pick(int lowest, int highest) { return *rc::gen::resize(100, rc::gen::inRange(lowest, highest + 1)); }
bool one_in(int count) { return pick(1, count) == count; }

// Allows two thirds of the tokens, by all that went before.
class ShiftingGuide final : public Guide {
 public:
  void advance(std::span<const TokenId> tokens, const Lookahead& ahead) override {
    sums_.resize(1);
    for (const TokenId token : tokens) sums_[0] += token;
    draft_.clear();
    ready_ = false;
    for (const TokenId token : ahead.proposal) {
      if (std::ssize(draft_) == ahead.most || !allows(sums_.back(), token)) break;
      draft_.push_back(token);
      sums_.push_back(sums_.back() + token);
    }
  }
  bool wait(std::chrono::steady_clock::time_point) override { return ready_ |= ++askings_ % 7 != 0; }
  std::vector<TokenId> draft() override { return draft_; }
  bool fill(int drafted, std::span<kernels::MaskWord> mask) override {
    std::ranges::fill(mask, 0);
    for (int token = 0; token < 32 * std::ssize(mask); ++token)
      mask[token / 32] |= (allows(sums_.at(drafted), token) ? 1U : 0U) << token % 32;
    return sums_[drafted] % 2 == 0;
  }

 private:
  static bool allows(int sum, TokenId token) { return (sum + token) % 3 != 0; }

  std::vector<int> sums_;
  std::vector<TokenId> draft_;
  int askings_ = 1;
  bool ready_ = false;
};

EngineRequest random_request(const std::string& adapter) {
  EngineRequest request{
      .tokens = std::vector<TokenId>(pick(1, 40)), .max_new_tokens = pick(1, 50), .adapter = adapter};
  for (TokenId& token : request.tokens) token = pick(1, 30);
  request.sampling = {.temperature = one_in(2) ? 0 : 0.5F * pick(1, 3),
                      .seed = static_cast<uint64_t>(pick(0, 99))};
  if (one_in(3)) request.sampling.top_k = pick(1, 20);
  if (one_in(3)) request.sampling.top_p = 0.8F;
  if (one_in(3)) request.sampling.repetition_penalty = 1.3F;
  if (one_in(3)) request.sampling.frequency_penalty = request.sampling.presence_penalty = 0.4F;
  if (one_in(3)) request.logit_bias = {{pick(1, 6), 4}};
  // Few tokens, so that the stop token and the phrases come up.
  if (one_in(2)) request.allowed_tokens = {1, 2, 3, 4, 5, 6};
  if (one_in(3)) request.banned_phrases = {{pick(1, 6), pick(1, 6)}, {2, 2, 2}};
  if (one_in(3)) request.stop_tokens = {pick(1, 6)};
  request.min_tokens = pick(0, request.max_new_tokens);
  request.top_logprobs = pick(0, 3);
  return request;
}

std::vector<std::pair<TokenId, float>> scores_of(const Reply& reply) {
  std::vector<std::pair<TokenId, float>> scores;
  for (const ScoredToken& token : reply.tokens) {
    scores.emplace_back(token.token, token.logprob);
    for (const auto& [other, logprob] : token.top) scores.emplace_back(other, logprob);
  }
  return scores;
}

TEST_CASE("on the CPU, random drafts change neither a token nor a bit of a log-probability") {
  // Dense, windowed, with experts, recurrent, and quantised with a cache in FP8.
  ComparisonSetup setup{.model = GENERATE("qwen3", "gemma3", "qwen3_moe", "qwen3_5_text", "llama_gptq")};
  CAPTURE(setup.model);
  setup.options.device = "cpu";
  if (setup.model == "llama_gptq") setup.options.kv_type = kernels::KvType::fp8;
  setup.options.pipeline_depth = GENERATE(1, 2);
  Comparison drafting(setup);
  setup.options.speculation = false;
  Comparison plain(setup);

  CHECK(rc::check([&] {
    std::vector<EngineRequest> requests(pick(1, 3));
    std::vector<bool> guided;
    for (EngineRequest& request : requests) {
      request =
          random_request(std::next(plain.answers().begin(), pick(0, std::ssize(plain.answers()) - 1))->first);
      guided.push_back(one_in(3));
    }
    const auto serve = [&](Comparison& comparison) {
      for (size_t i = 0; i < requests.size(); ++i)
        requests[i].guide = guided[i] ? std::make_shared<ShiftingGuide>() : nullptr;
      return comparison.serve(requests);
    };
    const std::vector<Reply> wanted = serve(plain);
    for (size_t i = 0; i < requests.size(); ++i) {
      std::vector<TokenId> whole = requests[i].tokens;
      for (const ScoredToken& token : wanted[i].tokens) whole.push_back(token.token);
      if (!one_in(5)) requests[i].draft_source = std::make_shared<RandomDrafts>(whole, 384, pick(0, 999));
    }
    const std::vector<Reply> got = serve(drafting);
    for (size_t i = 0; i < requests.size(); ++i) {
      RC_ASSERT(scores_of(got[i]) == scores_of(wanted[i]));
      RC_ASSERT(got[i].error.has_value() == wanted[i].error.has_value());
    }
  }));
  const EngineStats stats = drafting.engine().stats();
  CHECK(stats.accepted_tokens > 50);
  CHECK(stats.drafted_tokens > stats.accepted_tokens + 50);
  CHECK(plain.engine().stats().drafted_tokens == 0);
}

TEST_CASE("verified drafts answer as PEFT does", "[drafts]") {
  const std::string model = GENERATE("qwen3", "gemma4_text", "gpt_oss", "qwen3_5_text");
  ComparisonSetup setup{.model = model,
                        .adapters = {model == "qwen3"     ? "grown"
                                     : model == "gpt_oss" ? "all_linear"
                                                          : "r8"}};
  setup.options.pipeline_depth = 2;
  CAPTURE(model);
  CHECK(Comparison(setup).run_with_drafts().differences == std::string());
}

}  // namespace
}  // namespace troupe::test
