// Values and sizes at which a GPU's kernels take another path.

#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>

#include "tests/kernels/rig.h"

namespace troupe::kernels::conformance {
namespace {

// Each token's score may stray three times as far as the oracle's own rounding moves any.
void check_scores(const PlainModel& model, const Sequence& sequence, const std::vector<int>& step_sizes) {
  const std::vector<Values> exact = oracle_logits(model, sequence, Rounding::nothing);
  for (const Subject& subject : backends_under_test()) {
    const std::vector<Values> rounded = oracle_logits(model, sequence, subject.rounding);
    double rounding_error = 0;
    for (size_t row = 0; row < exact.size(); ++row) {
      for (size_t id = 0; id < exact[row].size(); ++id) {
        rounding_error = std::max(rounding_error, std::abs(exact[row][id] - rounded[row][id]));
      }
    }
    const auto results = Rig(subject, model, 2 << 20).score({sequence}, step_sizes).at(0);
    for (size_t row = 0; row < exact.size(); ++row) {
      CAPTURE(subject.name, row, rounding_error);
      const TokenLogprob scored = results.at(row).chosen;
      REQUIRE(rounding_error < 0.1);
      REQUIRE(std::abs(scored.logprob - log_softmax(exact[row]).at(scored.token)) <= 3 * rounding_error);
    }
  }
}

}  // namespace

TEST_CASE("Attention is right when every query times every key is -65,536", "[conformance]") {
  PlainModel model({.layers = 1,
                    .hidden = 32,
                    .intermediate = 32,
                    .heads = 1,
                    .head_size = 256,
                    .vocab = 37,
                    .biases = true,
                    .learned_positions = true});
  for (const auto& [module, value] : {std::pair(InLayer::q, 16.0F), std::pair(InLayer::k, -16.0F)}) {
    PlainModule& projection = model.modules[site_of(0, module)];
    std::ranges::fill(projection.weight.values, 0);
    std::ranges::fill(projection.bias, value);
  }
  check_scores(model, {random_tokens(7, 37, 1)}, {5, 1});
}

TEST_CASE("A gated prefill is right up to the highest rank that is fused, and beyond", "[conformance]") {
  const int rank = GENERATE(24, 256, 264);
  CAPTURE(rank);
  const PlainModel model({.layers = 1,
                          .hidden = 32,
                          .intermediate = rank == 24 ? 544 : 32,
                          .heads = 1,
                          .vocab = 37,
                          .biases = true});
  PlainAdapter adapter(model, {.rank = rank, .gains = true, .shifts = true}, 1);
  // The gate and `up` need not have the same rank.
  if (rank == 24)
    adapter.changes[site_of(0, InLayer::gate)] =
        PlainAdapter(model, {.rank = 3}, 2).changes[site_of(0, InLayer::gate)];
  check_scores(model, {random_tokens(44, 37, 1), &adapter}, {43, 1});
}

}  // namespace troupe::kernels::conformance
