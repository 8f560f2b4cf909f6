#include "runtime/policy/draft_lengths.h"

#include <algorithm>
#include <cmath>
#include <queue>

namespace troupe {
namespace {

// Each tally counts the matches up to one of these lengths, and the last tally all longer ones.
constexpr std::array kLongestMatches = {1, 2, 3, 5, 8, 16};
// What each tally assumes at first, and how many guesses that counts as.
constexpr std::array kFirstChances = {0.08F, 0.22F, 0.38F, 0.52F, 0.68F, 0.82F, 0.93F};
constexpr float kWeightOfAssumption = 4;
constexpr float kMemory = 64;  // in guesses

// The costs are only estimates, so a token must promise this much more than it takes.
constexpr double kCaution = 1.15;
// Drafts fill a step only until its rows take this many times as long as reading the weights, since it is
// then bound by its arithmetic. They may always fill it to kLeastFullStep rows.
constexpr double kMostReads = 4;
constexpr int kLeastFullStep = 24;
// The part of its time that drafts may add to a step in which another tenant waits too.
constexpr double kMostSharedDelay = 0.15;

size_t tally_of(int matched) {
  return std::ranges::lower_bound(kLongestMatches, matched) - kLongestMatches.begin();
}

}  // namespace

float Acceptance::chance(int matched) const {
  const size_t index = tally_of(matched);
  return (tallies_[index].right + kWeightOfAssumption * kFirstChances[index]) /
         (tallies_[index].all + kWeightOfAssumption);
}

void Acceptance::observe(int matched, bool right) {
  Tally& tally = tallies_[tally_of(matched)];
  constexpr float kKept = 1 - 1 / kMemory;
  tally = {tally.right * kKept + (right ? 1.0F : 0.0F), tally.all * kKept + 1};
}

int DraftLengths::spare_rows(int busy_rows) const {
  if (costs_.rows_per_read == 0) return 0;
  return std::max(std::max(static_cast<int>(kMostReads * costs_.rows_per_read), kLeastFullStep) - busy_rows,
                  0);
}

std::vector<int> DraftLengths::choose(std::span<const DraftOffer> drafts, StepLoad load, int room) const {
  struct Growing {
    double tokens = 1;  // that the request can expect of the step
    double chance = 1;  // that its next draft token is accepted
    double cost = 0;    // of that one
  };
  std::vector<int> lengths(drafts.size());
  std::vector<Growing> growing(drafts.size());
  // Each draft's next token, ranked by its request's relative gain in tokens over its cost.
  std::priority_queue<std::pair<double, size_t>> next;
  const auto offer = [&](size_t index) {
    if (lengths[index] == std::ssize(drafts[index].chances)) return;
    auto& [tokens, chance, cost] = growing[index];
    chance *= drafts[index].chances[lengths[index]];
    cost = row_of(drafts[index]) * (costs_.replays ? 1 + chance : 1);
    next.emplace(chance / tokens / cost, index);
  };

  double time = costs_.rows_per_read + load.rows;
  for (size_t index = 0; index < drafts.size(); ++index) {
    time += row_of(drafts[index]) - 1;
    offer(index);
  }
  const double longest_if_shared = time * (1 + kMostSharedDelay);
  for (room = std::min(room, spare_rows(load.rows)); room > 0 && !next.empty(); --room) {
    const auto [worth, index] = next.top();
    next.pop();
    if (worth <= kCaution * load.requests / time) break;
    time += growing[index].cost;
    if (load.shared && time > longest_if_shared) break;
    growing[index].tokens += growing[index].chance;
    ++lengths[index];
    offer(index);
  }
  return lengths;
}

int DraftLengths::worthwhile(const DraftOffer& draft, StepLoad load) const {
  const int length = choose({&draft, 1}, load, spare_rows(load.rows)).front();
  double tokens = 1;
  double chance = 1;
  for (int i = 0; i < length; ++i) tokens += chance *= draft.chances[i];
  const double delay = (length * row_of(draft) + costs_.rows_of_drain) /
                       (costs_.rows_per_read + load.rows - 1 + row_of(draft));
  return std::log(tokens) > load.requests * std::log1p(delay) ? length : 0;
}

}  // namespace troupe
