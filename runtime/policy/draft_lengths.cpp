#include "runtime/policy/draft_lengths.h"

#include <algorithm>
#include <queue>

namespace troupe {
namespace {

// The longest match of each tally but the last, and what is assumed before a request has shown anything.
constexpr std::array kLongestMatches = {1, 2, 3, 5, 8, 16};
constexpr std::array kFirstChances = {0.08F, 0.22F, 0.38F, 0.52F, 0.68F, 0.82F, 0.93F};
constexpr float kWeightOfAssumption = 4;
constexpr float kMemory = 64;  // in guesses

// The costs are only estimates, so a token must promise this much more than it takes.
constexpr double kCaution = 1.15;
// Beyond so many reads' worth of rows, a step is bound by its arithmetic.
constexpr double kMostReads = 4;
constexpr int kLeastFullStep = 24;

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

std::vector<int> DraftLengths::choose(std::span<const Chances> drafts, int busy_rows, int room) const {
  std::vector<int> lengths(drafts.size());
  // Each draft's next token, by the chance that it is accepted.
  std::priority_queue<std::pair<double, size_t>> next;
  for (size_t index = 0; index < drafts.size(); ++index) {
    if (!drafts[index].empty()) next.emplace(drafts[index].front(), index);
  }
  double tokens = busy_rows;
  double time = costs_.rows_per_read + busy_rows;
  for (room = std::min(room, spare_rows(busy_rows)); room > 0 && !next.empty(); --room) {
    const auto [chance, index] = next.top();
    const double cost = costs_.replays ? 1 + chance : 1;
    if (chance / cost <= kCaution * tokens / time) break;
    tokens += chance;
    time += cost;
    next.pop();
    if (++lengths[index] < std::ssize(drafts[index]))
      next.emplace(chance * drafts[index][lengths[index]], index);
  }
  return lengths;
}

}  // namespace troupe
