#include "tests/peft/outputs.h"

#include <catch2/catch.hpp>

#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "tests/support/files.h"

namespace troupe::test {
namespace {

Json recorded_outputs(const std::string& model) {
  return Json::parse(read_file(source_path("tests/data/trainers/outputs") / (model + ".json"), 1 << 20));
}

double largest_difference(const std::vector<float>& got, const std::vector<float>& expected) {
  REQUIRE(got.size() == expected.size());
  double largest = 0;
  for (size_t i = 0; i < got.size(); ++i) largest = std::max<double>(largest, std::abs(got[i] - expected[i]));
  return largest;
}

void check_distribution(const ScoredToken& drawn, const Json& expected) {
  const std::vector<TokenId> kept = expected.at("tokens");
  const auto check = [&](TokenId token, float logprob) {
    CAPTURE(token);
    const auto place = std::ranges::find(kept, token);
    if (place == kept.end()) {
      CHECK(logprob == -INFINITY);
    } else {
      const float right = expected.at("logprobs").at(place - kept.begin());
      CHECK(logprob == Approx(right).margin(expected.at("tolerance").get<double>()));
    }
  };
  CHECK(std::ranges::count(kept, drawn.token) == 1);
  check(drawn.token, drawn.logprob);
  REQUIRE(drawn.top.size() == kernels::kMaxTopLogprobs);
  double total = 0;
  for (const auto& [token, logprob] : drawn.top) {
    check(token, logprob);
    total += std::exp(logprob);
  }
  if (kept.size() <= drawn.top.size()) CHECK(total == Approx(1).margin(1e-4));
}

}  // namespace

void check_pooled_outputs(ComparisonSetup setup) {
  const Json recorded = recorded_outputs(setup.model);
  setup.adapters = {kBase};
  for (const auto& [name, entry] : recorded.at("pooled").items()) {
    if (name != kBase)
      setup.other_adapters[name] = source_path("tests/data") / entry.at("adapter").get<std::string>();
  }
  Comparison comparison(setup);
  const ExpectedCase& plain = comparison.answers().at(kBase).cases[0];
  std::vector<EngineRequest> requests{{.tokens = plain.prompt,
                                       .max_new_tokens = static_cast<int>(plain.tokens.size()),
                                       .sampling = {.temperature = 0}}};
  for (const auto& [name, entry] : recorded.at("pooled").items()) {
    for (const Json& prompt : recorded.at("prompts")) {
      requests.push_back({.tokens = prompt,
                          .max_new_tokens = 0,
                          .adapter = name,
                          .output = entry.at("output") == "scores" ? Output::scores : Output::vector});
    }
  }
  // The second round finds the prompts cached.
  for (int round = 0; round < 2; ++round) {
    const std::vector<Reply> replies = comparison.serve(requests);
    REQUIRE(replies[0].tokens.size() == plain.tokens.size());
    for (size_t i = 0; i < plain.tokens.size(); ++i) CHECK(replies[0].tokens[i].token == plain.tokens[i]);
    auto reply = replies.begin() + 1;
    for (const auto& item : recorded.at("pooled").items()) {
      CAPTURE(setup.model, item.key(), round);
      for (const Json& values : item.value().at("values")) {
        CHECK(reply->tokens.empty());
        CHECK(largest_difference(reply++->values, values) <= item.value().at("tolerance").get<double>());
      }
    }
  }
}

void check_processed_logprobs(ComparisonSetup setup) {
  const Json cases = recorded_outputs(setup.model).at("processed");
  setup.adapters = {"r16"};
  std::vector<EngineRequest> requests;
  for (const Json& each : cases) {
    const Json& sampling = each.at("sampling");
    requests.push_back({.tokens = each.at("prompt"),
                        .max_new_tokens = 1,
                        .adapter = "r16",
                        .sampling = {.temperature = sampling.at("temperature"),
                                     .top_k = sampling.value("top_k", 0),
                                     .top_p = sampling.value("top_p", 1.0F),
                                     .min_p = sampling.value("min_p", 0.0F),
                                     .repetition_penalty = sampling.value("repetition_penalty", 1.0F)},
                        .top_logprobs = kernels::kMaxTopLogprobs,
                        .processed_logprobs = true});
    requests.push_back(requests.back());
    requests.back().processed_logprobs = false;
  }
  const std::vector<Reply> replies = Comparison(setup).serve(requests);
  for (size_t i = 0; i < cases.size(); ++i) {
    CAPTURE(cases[i].at("sampling").dump());
    const ScoredToken& processed = replies[2 * i].tokens.at(0);
    const ScoredToken& raw = replies[2 * i + 1].tokens.at(0);
    check_distribution(processed, cases[i]);
    CHECK(raw.token == processed.token);
    CHECK(std::isfinite(raw.top.back().logprob));
  }
}

namespace {

TEST_CASE("class scores and vectors equal PEFT's, in a batch with generation", "[outputs]") {
  ComparisonSetup setup{.model = GENERATE("llama", "qwen3", "gpt2", "qwen3_next")};
  setup.options.pipeline_depth = GENERATE(1, 2);
  // Then a long prompt takes several steps, and there are more rows to pool than a step has room for.
  if (setup.options.pipeline_depth == 2) {
    setup.options.step_tokens = 32;
    setup.options.max_running = 4;
  }
  check_pooled_outputs(setup);
}

TEST_CASE("processed log-probabilities equal transformers'", "[outputs]") {
  check_processed_logprobs({.model = "llama"});
}

TEST_CASE("only a classifier gives scores, and it gives no tokens", "[outputs]") {
  Comparison comparison(
      {.model = "llama",
       .adapters = {"r5"},
       .other_adapters = {{"reward", source_path("tests/data/trainers/adapters/llama/reward")}}});
  const std::vector<Reply> replies =
      comparison.serve({{.tokens = {5, 6}, .max_new_tokens = 0, .adapter = "r5", .output = Output::scores},
                        {.tokens = {5, 6}, .max_new_tokens = 1, .adapter = "reward"},
                        {.tokens = {5, 6}, .max_new_tokens = 1, .adapter = "r5"}});
  const auto message = [&](int index) { return replies[index].error ? replies[index].error->what() : ""; };
  CHECK_THAT(message(0), Catch::Contains("no score head"));
  CHECK_THAT(message(1), Catch::Contains("gives no text"));
  CHECK(replies[2].tokens.size() == 1);
}

}  // namespace
}  // namespace troupe::test
