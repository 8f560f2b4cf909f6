#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>
#include <limits>

#include "tests/kernels/rig.h"

namespace troupe::kernels::conformance {
namespace {

constexpr size_t kSamplingPool = 256 << 10;
constexpr int kDrawsAtOnce = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
// A few fp32 roundings of logits below 16.
constexpr double kFloatSlack = 1e-4;

// Token t's embedding is the unit vector t, so the logits after it are exactly column t of the head.
struct LogitTable {
  explicit LogitTable(int vocab = 203) : model({.layers = 1, .hidden = 32, .vocab = vocab, .bare = true}) {
    Table& embedding = model.modules[kEmbeddingSite].weight;
    for (size_t i = 0; i < embedding.values.size(); ++i) embedding.values[i] = i / 32 % 32 == i % 32 ? 1 : 0;
    model.modules[kHeadSite].weight = random_table(vocab, 32, 2, 7);
  }

  float& logit(TokenId input, TokenId token) {
    return model.modules[kHeadSite].weight.values[token * 32 + input];
  }

  // The rest are `others`.
  void set(TokenId input, const std::map<TokenId, float>& logits, float others) {
    for (TokenId token = 0; token < model.spec.vocab; ++token) logit(input, token) = others;
    for (const auto& [token, value] : logits) logit(input, token) = value;
  }

  Values after(TokenId input) {
    Values logits(model.spec.vocab);
    for (TokenId token = 0; token < model.spec.vocab; ++token) logits[token] = logit(input, token);
    return logits;
  }

  PlainModel model;
};

struct Question {
  Sampling sampling;
  std::vector<TokenAdjustment> history;
  bool count_input = false;
};

// Row i is asked with seed i / 2 at position i % 2.
std::vector<SampleResult> ask(Rig& rig, TokenId input, const Question& question, int draws) {
  static const Sequence kAny;
  std::vector<SampleResult> results;
  for (int first = 0; first < draws; first += kDrawsAtOnce) {
    const int count = std::min(kDrawsAtOnce, draws - first);
    rig.rewind(kAny);
    rig.add_slice(kAny, std::vector<TokenId>(count, input));
    for (int i = 0; i < count; ++i) {
      SampleRow row{.position = i % 2,
                    .top_logprobs = 3,
                    .sampling = question.sampling,
                    .count_input = question.count_input};
      row.sampling.seed = (first + i) / 2;
      rig.add_sample(row, question.history, count - 1 - i);
    }
    for (const SampleResult& result : rig.run()) results.push_back(result);
  }
  return results;
}

// Each draw must be the oracle's, and report the model's own log-probabilities.
void check_draws(LogitTable& table, TokenId input, const Question& question, const Values& chances,
                 int draws) {
  const Values logprobs = log_softmax(table.after(input));
  const auto most_likely = std::max_element(logprobs.begin(), logprobs.end());
  for (const Subject& subject : backends_under_test()) {
    Rig rig(subject, table.model, kSamplingPool);
    const std::vector<SampleResult> results = ask(rig, input, question, draws);
    for (int i = 0; i < draws; ++i) {
      CAPTURE(subject.name, i);
      const Draw expected = oracle_draw(chances, i / 2, i % 2);
      const TokenLogprob chosen = results.at(i).chosen;
      if (expected.margin > kFloatSlack) REQUIRE(chosen.token == expected.token);
      REQUIRE(std::abs(chosen.logprob - logprobs.at(chosen.token)) <= kFloatSlack);
      REQUIRE(std::abs(results[i].top[0].logprob - *most_likely) <= kFloatSlack);
    }
  }
}

void check_draws(LogitTable& table, TokenId input, const Question& question, int draws) {
  check_draws(table, input, question,
              oracle_distribution(table.after(input), question.sampling, question.history), draws);
}

}  // namespace

TEST_CASE("Each sampling rule draws what the oracle draws", "[conformance]") {
  const auto [rule, sampling] = GENERATE(table<const char*, Sampling>({
      {"greedy", {.temperature = 0}},
      {"plain", {}},
      {"cold", {.temperature = 0.2F}},
      {"hot", {.temperature = 5}},
      {"top-k", {.temperature = 4, .top_k = 6}},
      {"top-k of all", {.top_k = 100'000}},
      {"top-p", {.top_p = 0.3F}},
      {"min-p", {.temperature = 2, .min_p = 0.8F}},
      {"top-p of what top-k left", {.temperature = 3, .top_k = 12, .top_p = 0.45F}},
      {"all filters", {.temperature = 0.8F, .top_k = 50, .top_p = 0.9F, .min_p = 0.4F}},
  }));
  CAPTURE(rule);
  LogitTable table;
  check_draws(table, 3, {sampling}, 24);
}

TEST_CASE("Sampling is right over a large vocabulary", "[conformance]") {
  LogitTable table(9001);
  check_draws(table, 1, {{.top_k = 3000, .top_p = 0.8F}}, 4);
}

// A GPU's thread takes 32 turns over 131,072 tokens, and its marks for them then wrap around.
TEST_CASE("Filters find their tokens anywhere in a very large vocabulary", "[conformance]") {
  LogitTable table(135'301);
  const std::map<TokenId, float> likely{{0, 9},        {1, 9.5F},    {4096, 8.5F},    {70'003, 9.25F},
                                        {131'072, 10}, {131'080, 9}, {135'300, 9.75F}};
  for (const auto& [token, value] : likely) table.logit(0, token) = value;
  check_draws(table, 0, {{.temperature = 2, .top_k = 7, .top_p = 0.6F}}, 6);
}

TEST_CASE("Top-p is right when it drops most draws, and top-k when few logits are finite", "[conformance]") {
  LogitTable table(1500);
  check_draws(table, 2, {{.temperature = 20, .top_p = 0.01F}}, 8);
  table.set(0, {}, 1);
  check_draws(table, 0, {{.top_k = 3, .top_p = 0.1F}}, 4);

  Question question{{.top_k = 9, .top_p = 0.8F}};
  for (TokenId token = 4; token < 1500; ++token) question.history.push_back({token, 0, 0, -kInfinity});
  check_draws(table, 1, question, 8);
}

TEST_CASE("Filters keep ties, and extreme settings keep the best token", "[conformance]") {
  LogitTable table;
  table.set(0, {{200, 3}, {9, 2}, {77, 2}, {140, 2}}, -9);
  table.set(1, {{150, 4}, {31, 4}, {202, 4}}, 1);
  check_draws(table, 0, {{.temperature = 3, .top_k = 2}}, 24);
  check_draws(table, 0, {{.top_p = 0.5F}}, 24);
  check_draws(table, 1, {{.temperature = 0}}, 2);
  check_draws(table, 1, {{.min_p = 1}}, 12);
  check_draws(table, 0, {{.top_p = 1e-9F}}, 4);
  check_draws(table, 0, {{.temperature = 1e-6F}}, 4);
}

TEST_CASE("Bias and penalties apply in order", "[conformance]") {
  LogitTable table;
  table.set(5, {{5, 3}, {10, 2.5F}, {20, -0.5F}, {30, -1}, {40, 2}, {202, 1}}, -6);
  Question question{{.repetition_penalty = 2, .frequency_penalty = 0.4F, .presence_penalty = 0.7F},
                    {{10, 1, 3, 0}, {20, 1, 0, 0}, {30, 1, 0, 3}, {40, 0, 0, -100}, {202, 1, 1, 0}}};
  SECTION("when sampling") { check_draws(table, 5, question, 48); }
  SECTION("when greedy") {
    question.sampling.temperature = 0;
    question.history.push_back({5, 1, 1, 0});
    check_draws(table, 5, question, 2);
  }
  SECTION("with a pending input, new or seen before") {
    const int earlier = GENERATE(0, 2);
    std::vector<TokenAdjustment> complete = question.history;
    complete.push_back({5, 1, earlier + 1, 0});
    if (earlier > 0) question.history.push_back({5, 1, earlier, 0});
    question.count_input = true;
    check_draws(table, 5, question, oracle_distribution(table.after(5), question.sampling, complete), 48);
  }
}

TEST_CASE("Draws follow the distribution", "[conformance]") {
  constexpr int kDraws = 512;
  // With five degrees of freedom, chance exceeds this once in ten thousand sets of seeds.
  constexpr double kChiSquareLimit = 25.7;
  LogitTable table(40);
  table.set(0, {{2, 2}, {8, 1.5F}, {15, 1}, {21, 0.5F}, {33, 0}, {39, -0.5F}}, -2);
  const Question question{{.temperature = 1.3F, .top_k = 6}};
  const Values chances = oracle_distribution(table.after(0), question.sampling, {});
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    Rig rig(subject, table.model, kSamplingPool);
    std::vector<int> counts(chances.size());
    for (const SampleResult& result : ask(rig, 0, question, kDraws)) ++counts.at(result.chosen.token);
    double chi_square = 0;
    for (size_t token = 0; token < chances.size(); ++token) {
      const double expected = kDraws * chances[token];
      if (expected > 0 || counts[token] > 0) chi_square += std::pow(counts[token] - expected, 2) / expected;
    }
    CHECK(chi_square < kChiSquareLimit);
  }
}

TEST_CASE("A row of NaN or infinity fails alone", "[conformance]") {
  LogitTable table;
  PlainAdapter spoiler(table.model, {}, 0);
  spoiler.changes[kHeadSite].shift.assign(spoiler.vocab, 0);
  spoiler.changes[kHeadSite].shift[117] = GENERATE(std::numeric_limits<float>::quiet_NaN(), +kInfinity);
  const Sampling sampling = GENERATE(Sampling{.temperature = 0}, Sampling{.top_k = 5, .top_p = 0.9F});
  const Sequence spoiled{{}, &spoiler};
  const Sequence sound;
  const Draw expected = oracle_draw(oracle_distribution(table.after(2), sampling, {}), 0, 0);
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    Rig rig(subject, table.model, kSamplingPool);
    for (const Sequence* sequence : {&spoiled, &sound}) {
      rig.add_slice(*sequence, {2});
      rig.add_sample({.top_logprobs = 2, .sampling = sampling});
    }
    const std::vector<SampleResult> results = rig.run();
    CHECK_FALSE(std::isfinite(results.at(0).chosen.logprob));
    CHECK(results[0].chosen.token >= 0);
    CHECK(results[0].chosen.token < spoiler.vocab);
    CHECK(results.at(1).chosen.token == expected.token);
  }
}

TEST_CASE("A row samples only from its own vocabulary", "[conformance]") {
  LogitTable table;
  table.set(0, {{150, 30}, {7, 15}}, -20);
  PlainAdapter grown(table.model, {.added_tokens = 2}, 0);
  grown.changes[kHeadSite].rows.values[32] = 60;
  const PlainAdapter shrunk(table.model, {.added_tokens = -100}, 0);
  const std::vector<Sequence> sequences{{{}, &grown}, {}, {{}, &shrunk}};
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    Rig rig(subject, table.model, kSamplingPool);
    for (const Sequence& sequence : sequences) {
      rig.add_slice(sequence, {0});
      rig.add_sample({});
    }
    const std::vector<SampleResult> results = rig.run();
    CHECK(results.at(0).chosen.token == 204);
    CHECK(results.at(1).chosen.token == 150);
    CHECK(results.at(2).chosen.token == 7);
    for (const SampleResult& result : results) CHECK(std::abs(result.chosen.logprob) <= kFloatSlack);
  }
}

}  // namespace troupe::kernels::conformance
