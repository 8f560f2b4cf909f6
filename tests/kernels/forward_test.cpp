#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>
#include <cstring>
#include <deque>

#include "tests/kernels/rig.h"

namespace troupe::kernels::conformance {
namespace {

constexpr size_t kForwardPool = 2 << 20;

// A back end rounds other values than the oracle does, so its error is another draw of the same size. The
// largest of a few thousand draws is well within twice that of another such set; one more is for luck.
constexpr double kErrorsAllowed = 3;

std::vector<Values> logprobs_of(const PlainModel& model, const Sequence& sequence, Rounding rounding) {
  std::vector<Values> rows = oracle_logits(model, sequence, rounding);
  for (Values& row : rows) row = log_softmax(row);
  return rows;
}

double largest_difference(const std::vector<Values>& a, const std::vector<Values>& b) {
  double largest = 0;
  for (size_t row = 0; row < a.size(); ++row) {
    for (size_t i = 0; i < std::min(a[row].size(), b[row].size()); ++i) {
      largest = std::max(largest, std::abs(a[row][i] - b[row][i]));
    }
  }
  return largest;
}

// The exact log-probabilities of a sequence, and how far a precision may stray from them.
struct Expected {
  Expected(const PlainModel& model, const Sequence& sequence, Rounding rounding)
      : exact(logprobs_of(model, sequence, Rounding::nothing)),
        tolerance(kErrorsAllowed * largest_difference(exact, logprobs_of(model, sequence, rounding))) {}

  void check(const std::vector<SampleResult>& results) const {
    REQUIRE(results.size() == exact.size());
    for (size_t position = 0; position < results.size(); ++position) {
      const Values& row = exact[position];
      const SampleResult& result = results[position];
      Values sorted = row;
      const int listed = std::min<int>(kMaxTopLogprobs, std::ssize(row));
      std::partial_sort(sorted.begin(), sorted.begin() + listed, sorted.end(), std::greater());
      bool top_is_right = true;
      for (int i = 0; i < listed; ++i) {
        const auto [token, logprob] = result.top[i];
        top_is_right &=
            std::abs(logprob - row.at(token)) <= tolerance && std::abs(logprob - sorted[i]) <= tolerance;
      }
      CAPTURE(position, tolerance, result.top[0].logprob, sorted[0]);
      REQUIRE(result.chosen.token == token_to_score(position, row.size()));
      REQUIRE(std::abs(result.chosen.logprob - row[result.chosen.token]) <= tolerance);
      REQUIRE(top_is_right);
    }
  }

  std::vector<Values> exact;
  double tolerance;
};

// A model and sequences that share its steps.
struct Scene {
  explicit Scene(const ModelSpec& spec) : model(spec) {}

  Sequence& add(int length, const PlainAdapter* adapter = nullptr) {
    const int vocab = adapter ? adapter->vocab : model.spec.vocab;
    Sequence& sequence =
        sequences.emplace_back(Sequence{random_tokens(length, vocab, sequences.size()), adapter});
    sequence.tokens[length / 2] = vocab - 1;
    return sequence;
  }

  const PlainAdapter* adapter(const AdapterSpec& spec) {
    return &adapters.emplace_back(model, spec, adapters.size());
  }

  // Otherwise a back end could ignore the adapter and pass.
  void require_clear_effect(Sequence sequence, const Expected& expected) const {
    sequence.adapter = nullptr;
    for (TokenId& token : sequence.tokens) token %= model.spec.vocab;
    REQUIRE(largest_difference(expected.exact, logprobs_of(model, sequence, Rounding::nothing)) >
            3 * expected.tolerance);
  }

  void check(const std::vector<int>& step_sizes) const {
    std::map<Rounding, std::vector<Expected>> by_rounding;
    for (const Subject& subject : backends_under_test()) {
      std::vector<Expected>& expected = by_rounding[subject.rounding];
      const auto results = Rig(subject, model, kForwardPool).score(sequences, step_sizes);
      for (size_t index = 0; index < sequences.size(); ++index) {
        CAPTURE(subject.name, index);
        if (index == expected.size()) {
          expected.emplace_back(model, sequences[index], subject.rounding);
          if (sequences[index].adapter) require_clear_effect(sequences[index], expected[index]);
        }
        expected[index].check(results[index]);
      }
    }
  }

  PlainModel model;
  std::deque<PlainAdapter> adapters;
  std::vector<Sequence> sequences;
};

constexpr AdapterSpec kEverything{.rank = 12,
                                  .table_rank = 3,
                                  .gains = true,
                                  .shifts = true,
                                  .norms = true,
                                  .replace_every = 7,
                                  .added_tokens = 5};

bool same_bits(const std::vector<SampleResult>& a, const std::vector<SampleResult>& b) {
  const auto same = [](TokenLogprob x, TokenLogprob y) {
    return x.token == y.token && x.logprob == y.logprob;
  };
  return std::equal(
      a.begin(), a.end(), b.begin(), b.end(), [&](const SampleResult& x, const SampleResult& y) {
        return same(x.chosen, y.chosen) && std::equal(x.top.begin(), x.top.end(), y.top.begin(), same);
      });
}

}  // namespace

TEST_CASE("The base model equals the oracle through prefill and decoding", "[conformance]") {
  Scene scene({});
  for (const int length : {37, 16, 5}) scene.add(length);
  scene.check({15, 1, 1, 17, 1});
}

TEST_CASE("Mixed ranks share a step with the base", "[conformance]") {
  Scene scene({});
  scene.add(6, scene.adapter({.rank = 1}));
  scene.add(5);
  const PlainAdapter* shared = scene.adapter({.rank = 5});
  scene.add(13, shared);
  scene.add(4, shared);
  scene.add(9, scene.adapter({.rank = 16, .every = 3}));
  scene.add(12, scene.adapter({.rank = 200}));
  scene.add(4);
  scene.check({2, 1, 8, 1});
}

TEST_CASE("A long chunk of one adapter is right", "[conformance]") {
  Scene scene({.layers = 1});
  scene.add(107, scene.adapter({.rank = 8}));
  scene.check({105, 1});
}

TEST_CASE("Each kind of change is applied, alone and beside the others", "[conformance]") {
  Scene scene({.biases = true});
  for (const AdapterSpec& spec : std::vector<AdapterSpec>{{.rank = 4, .gains = true},
                                                          {.shifts = true},
                                                          {.norms = true},
                                                          {.table_rank = 9},
                                                          {.replace_every = 3},
                                                          {.replace_every = 1, .added_tokens = 70},
                                                          {.rank = 2, .added_tokens = 1},
                                                          {.replace_every = 1, .added_tokens = -40},
                                                          kEverything}) {
    scene.add(7, scene.adapter(spec));
  }
  scene.add(7);
  scene.check({5, 1});
}

TEST_CASE("Each family's options equal the oracle", "[conformance]") {
  const auto [family, spec] = GENERATE(table<const char*, ModelSpec>({
      {"GPT-2",
       {.heads = 2,
        .kv_heads = 2,
        .head_size = 64,
        .norm = NormKind::layer,
        .activation = Activation::gelu_tanh,
        .gated = false,
        .biases = true,
        .learned_positions = true}},
      {"Gemma",
       {.heads = 2,
        .head_size = 256,
        .activation = Activation::gelu,
        .head_norms = true,
        .post_norms = true,
        .embedding_scale = 1.5F,
        .window = 7,
        .attention_cap = 3,
        .logit_cap = 2.5F}},
      {"Phi-3",
       {.heads = 4, .kv_heads = 2, .head_size = 96, .unrotated = 22, .rope_scale = 1.2F, .window = 18}},
      {"Qwen", {.layers = 1, .heads = 7, .head_size = 128, .biases = true}},
  }));
  CAPTURE(family);
  Scene scene(spec);
  scene.add(36).long_rope = true;
  scene.add(10, scene.adapter(kEverything));
  scene.check({8, 1, 25, 1});
}

TEST_CASE("Wide layers and a wide vocabulary are right", "[conformance]") {
  Scene scene({.layers = 1, .hidden = 32, .intermediate = 2336, .heads = 1, .vocab = 1601});
  scene.add(
      4, scene.adapter({.rank = 8, .table_rank = 2, .gains = true, .replace_every = 2, .added_tokens = 9}));
  scene.add(3);
  scene.check({3, 1});
}

TEST_CASE("Packed weights are right under adapters, for one token and for many", "[conformance]") {
  const Packing packing = GENERATE(from_range(every_packing()));
  CAPTURE(packing.codes, packing.group);
  Scene scene(
      {.layers = 1, .hidden = 128, .intermediate = 192, .heads = 2, .biases = true, .packing = packing});
  scene.add(40, scene.adapter({.rank = 8, .gains = true}));
  scene.add(38);
  scene.check({34, 3, 1});
}

TEST_CASE("Packed weights of lopsided shapes are right", "[conformance]") {
  const Packing packing = GENERATE(as<Packing>{}, kNf4, integers(4, 128));
  CAPTURE(packing.codes, packing.group);
  Scene long_rows(
      {.layers = 1, .hidden = 64, .intermediate = 4288, .heads = 2, .gated = false, .packing = packing});
  long_rows.add(11);
  long_rows.check({10, 1});
  Scene many_rows(
      {.layers = 1, .hidden = 128, .intermediate = 64, .heads = 4, .head_size = 64, .packing = packing});
  many_rows.add(106);
  many_rows.check({66, 40});
}

TEST_CASE("Packed weights whose inputs are reordered and padded are right", "[conformance]") {
  const Packing packing = GENERATE(as<Packing>{}, integers(4, 32), kFp8);
  Scene scene(
      {.layers = 1, .hidden = 64, .intermediate = 128, .heads = 2, .packing = packing, .reordered = true});
  scene.add(20, scene.adapter({.rank = 8}));
  scene.add(4);
  scene.check({20, 3, 1});
}

TEST_CASE("A long prefill on packed weights is right", "[conformance]") {
  const Packing packing = GENERATE(from_range(every_packing()));
  CAPTURE(packing.codes, packing.group);
  const PlainModel model(
      {.layers = 1, .hidden = 64, .intermediate = 64, .heads = 2, .vocab = 37, .packing = packing});
  const std::vector<Sequence> sequences(26, {random_tokens(20, model.spec.vocab, 1)});
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    const auto results = Rig(subject, model, kForwardPool, 2, {520, 26, 520}).score(sequences, {520});
    Expected(model, sequences.back(), subject.rounding).check(results.back());
  }
}

TEST_CASE("A cache in FP8 is right, with and without scales", "[conformance]") {
  Scene scene({.heads = 4,
               .kv_heads = 2,
               .head_size = GENERATE(32, 128),
               .window = 21,
               .kv_type = KvType::fp8,
               .kv_scales = GENERATE(false, true)});
  scene.add(50);
  scene.add(7);
  scene.check({30, 3, 1});
}

TEST_CASE("Wide rows and many heads are right", "[conformance]") {
  Scene scene(
      {.layers = 1, .hidden = 4128, .intermediate = 32, .heads = 1, .vocab = 37, .norm = NormKind::layer});
  scene.add(3, scene.adapter(kEverything));
  scene.check({2, 1});
  Scene heads({.layers = 1, .hidden = 64, .heads = 36, .kv_heads = 2, .head_size = 64, .head_norms = true});
  heads.add(11, heads.adapter({.rank = 4, .norms = true}));
  heads.check({9, 1});
}

TEST_CASE("Long contexts decode right, within and beyond a window", "[conformance]") {
  Scene scene({.hidden = 32, .intermediate = 32, .heads = 2, .vocab = 37, .window = 140});
  scene.add(280);
  scene.add(4);
  scene.check({1, 130, 1, 130, 1});
}

TEST_CASE("A rank far above the width is right", "[conformance]") {
  Scene scene({.layers = 1, .hidden = 32, .intermediate = 32, .heads = 1, .vocab = 37});
  scene.add(26, scene.adapter({.rank = 1000, .every = 2, .table_rank = 1000}));
  scene.add(3, scene.adapter({.rank = 3}));
  scene.check({24, 1});
}

TEST_CASE("The same plan gives the same bits", "[conformance]") {
  Scene scene({.layers = 1});
  scene.add(9, scene.adapter(kEverything));
  scene.add(6);
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    Rig rig(subject, scene.model, kForwardPool);
    const auto first = rig.score(scene.sequences, {7, 1});
    const auto second = rig.score(scene.sequences, {7, 1});
    CHECK(same_bits(first[0], second[0]));
    CHECK(same_bits(first[1], second[1]));
  }
}

TEST_CASE("An adapter that overflows harms no other row", "[conformance]") {
  Scene scene({.layers = 1});
  PlainAdapter overflowing(scene.model, {.rank = 4}, 1);
  for (PlainChange& change : overflowing.changes) change.scale = 3e38F;
  scene.add(5);
  scene.add(5, &overflowing);
  scene.add(5, scene.adapter({.rank = 4}));
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    const auto results = Rig(subject, scene.model, kForwardPool).score(scene.sequences, {4, 1});
    for (const SampleResult& result : results[1]) CHECK_FALSE(std::isfinite(result.chosen.logprob));
    for (const int index : {0, 2})
      Expected(scene.model, scene.sequences[index], subject.rounding).check(results[index]);
  }
}

TEST_CASE("A step reads the tokens that the one before it chose", "[conformance]") {
  Scene scene({.layers = 1});
  const Sequence base = scene.add(3);
  const Sequence tuned = scene.add(4, scene.adapter(kEverything));
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    Rig rig(subject, scene.model, kForwardPool);
    const auto submit = [&](const std::vector<std::pair<const Sequence*, std::vector<TokenId>>>& slices) {
      for (const auto& [sequence, tokens] : slices) {
        rig.add_slice(*sequence, tokens);
        rig.add_sample({.top_logprobs = 20, .sampling = {.temperature = 0}});
      }
      rig.submit();
    };
    submit({{&base, base.tokens}, {&tuned, tuned.tokens}});
    submit({{&tuned, {pending_token(1)}}, {&base, {pending_token(0)}}});
    const std::vector<SampleResult> chosen = rig.backend().collect();
    const std::vector<SampleResult> launched_ahead = rig.backend().collect();
    REQUIRE(chosen.at(0).chosen.token != chosen.at(1).chosen.token);

    rig.rewind(base);
    rig.rewind(tuned);
    submit({{&base, base.tokens}, {&tuned, tuned.tokens}});
    rig.backend().collect();
    submit({{&tuned, {chosen[1].chosen.token}}, {&base, {chosen[0].chosen.token}}});
    CHECK(same_bits(launched_ahead, rig.backend().collect()));
  }
}

TEST_CASE("A step without samples still writes its keys and values", "[conformance]") {
  Scene scene({.layers = 1});
  const Sequence& sequence = scene.add(18);
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    Rig rig(subject, scene.model, kForwardPool);
    rig.add_slice(sequence, {sequence.tokens.begin(), sequence.tokens.end() - 1});
    CHECK(rig.run().empty());
    rig.add_slice(sequence, {sequence.tokens.back()});
    rig.add_sample({.forced = 9});
    const Expected expected(scene.model, sequence, subject.rounding);
    CHECK(std::abs(rig.run().at(0).chosen.logprob - expected.exact.back()[9]) <= expected.tolerance);
  }
}

}  // namespace troupe::kernels::conformance
