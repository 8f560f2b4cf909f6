#include <catch2/catch.hpp>
#include <numeric>

#include "runtime/drafts/drafter.h"
#include "runtime/drafts/sources.h"
#include "tests/engine/toy_device.h"

namespace troupe::test {
namespace {

using Tokens = std::vector<TokenId>;

Tokens run_of(TokenId first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

EngineRequest answered(const std::string& tenant, const Tokens& answer) {
  return {.tokens = joined({0}, answer), .prompt_length = 1, .adapter = "a", .tenant = tenant};
}

TEST_CASE("a prediction finds its place again after an edit, and not an earlier place that looks alike") {
  // Token 7 comes twice.
  const auto source = prediction_source(joined(joined({7, 50}, run_of(100, 70)), {20, 7, 60, 61}), 1);
  Tokens tokens = {0, 7};
  CHECK(source->propose(tokens, 2).tokens == Tokens{50, 100});
  tokens = joined(joined(tokens, {50}), run_of(100, 69));
  CHECK(source->propose(tokens, 2).tokens == Tokens{169, 20});
  tokens = joined(tokens, {169, 999});
  CHECK(source->propose(tokens, 2).tokens.empty());
  tokens.push_back(7);
  CHECK(source->propose(tokens, 9).tokens == Tokens{60, 61});
}

TEST_CASE("a request's own text is continued from its longest match") {
  const auto source = own_text_source();
  const Proposal proposal = source->propose(Tokens{1, 2, 3, 4, 5, 9, 3, 8, 8, 1, 2, 3}, 2);
  CHECK(proposal.tokens == Tokens{4, 5});
  CHECK(proposal.matched == 3);
}

TEST_CASE("answers are remembered for their own tenant, salt and adapter alone") {
  AnswerMemory memory(1 << 20);
  memory.remember(answered("ours", run_of(10, 30)));
  EngineRequest request = answered("ours", {10, 11, 12});
  CHECK(Drafter(request, memory).propose(3).tokens == Tokens{13, 14, 15});

  const auto change = GENERATE(&EngineRequest::tenant, &EngineRequest::cache_salt, &EngineRequest::adapter);
  request.*change = "other";
  CHECK(Drafter(request, memory).propose(3).tokens.empty());
  memory.forget("a");
  CHECK(memory.bytes() == 0);
}

TEST_CASE("the memory of answers keeps to its budget, at the cost of the tenant that holds the most") {
  constexpr size_t kBudget = 2 << 20;
  AnswerMemory memory(kBudget);
  memory.remember(answered("light", run_of(10, 30)));
  for (int i = 0; i < 300; ++i) {
    EngineRequest request = answered("heavy", run_of(i, 2000));
    request.cache_salt = std::to_string(i % 3 == 0 ? i : -1);
    memory.remember(request);
    REQUIRE(memory.bytes() <= kBudget);
  }
  CHECK(memory.answers_for(answered("light", {})) != nullptr);
}

TEST_CASE("a draft is as long as its chances and the step's spare arithmetic allow") {
  const DraftLengths lengths({.rows_per_read = 5});
  const std::vector<DraftOffer> drafts = {{Chances(40, 0.99F)}, {Chances(40, 0.5F)}, {Chances(40, 0.05F)}};
  CHECK(lengths.worthwhile(drafts[0], {1}) > 12);
  CHECK(lengths.worthwhile(drafts[1], {1}) == 2);
  CHECK(lengths.worthwhile(drafts[2], {1}) == 0);
  CHECK(lengths.worthwhile(drafts[1], {16}) == 0);
  CHECK(lengths.worthwhile(drafts[0], {24}) == 0);
  CHECK(lengths.choose(drafts, {3}, 3) == std::vector{2, 1, 0});
  CHECK(DraftLengths({}).choose(drafts, {1}, 99) == std::vector{0, 0, 0});
  CHECK(DraftLengths({5, true}).worthwhile(drafts[0], {1}) < lengths.worthwhile(drafts[0], {1}));
}

TEST_CASE("a draft makes others wait little, and another tenant hardly at all") {
  const DraftOffer certain{Chances(31, 1)};
  CHECK(DraftLengths({5}).worthwhile(certain, {.requests = 2}) == 4);
  CHECK(DraftLengths({5}).worthwhile(certain, {.requests = 2, .shared = true}) == 1);
  CHECK(DraftLengths({64}).worthwhile(certain, {.requests = 2, .shared = true}) == 9);
}

TEST_CASE("a draft must be worth a drained pipeline, and the reading of its context") {
  const DraftLengths lengths({.rows_per_read = 64, .rows_per_key = 1.0 / 2048, .rows_of_drain = 6.4});
  CHECK(lengths.worthwhile({Chances(31, 0.08F)}, {1}) == 0);
  CHECK(lengths.worthwhile({Chances(31, 0.99F)}, {200}) == 0);
  CHECK(lengths.worthwhile({Chances(31, 0.5F)}, {1}) == 4);
  CHECK(lengths.worthwhile({Chances(31, 0.5F), 32768}, {1}) == 1);
}

TEST_CASE("a right prediction saves most steps, and a wrong one is soon given up") {
  const int depth = GENERATE(1, 2);
  const int state_pages = GENERATE(0, 2);
  const auto steps_with = [&](bool right) {
    ToyDevice device(64, {.tokens = 64, .slices = 4, .samples = 36}, depth, 0, {0}, state_pages,
                     {5, state_pages > 0});
    EngineRequest request = toy_request(1, 9, 300);
    const ToyAnswer expected = device.expected(request);
    for (const auto& [position, token] : expected.tokens)
      request.prediction.push_back(right || position < 11 ? token : position % kToyVocab);
    device.scheduler().submit(request);
    REQUIRE(device.run_until_idle());
    CHECK(device.answers[1].tokens == expected.tokens);
    return device.scheduler().stats();
  };
  CHECK(steps_with(true).steps < (state_pages > 0 ? 100 : 35));
  CHECK(steps_with(false).drafted_tokens < 75);
}

}  // namespace
}  // namespace troupe::test
