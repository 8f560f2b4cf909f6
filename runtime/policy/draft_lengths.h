#pragma once

// How many draft tokens each request takes into a step.

#include <array>
#include <span>
#include <vector>

namespace troupe {

// How often one source's guesses have been right for one request, by the length of the match behind them.
class Acceptance {
 public:
  float chance(int matched) const;
  void observe(int matched, bool right);

 private:
  struct Tally {
    float right = 0;
    float all = 0;
  };

  std::array<Tally, 7> tallies_;
};

// A step's time is taken to be that of reading the weights, plus that of each row's arithmetic.
struct StepCosts {
  double rows_per_read = 0;  // so many rows take as long as the reading; 0: no drafts
  bool replays = false;      // an accepted token passes through the model once more
};

// The chance of each of a draft's tokens, if those before it are right.
using Chances = std::vector<float>;

// A draft token is taken if it promises more tokens a second than the step gives without it.
class DraftLengths {
 public:
  explicit DraftLengths(StepCosts costs) : costs_(costs) {}

  // The most draft tokens in a step that has so many other rows.
  int spare_rows(int busy_rows) const;
  // A length for each draft, at most `room` in all.
  std::vector<int> choose(std::span<const Chances> drafts, int busy_rows, int room) const;

 private:
  StepCosts costs_;
};

}  // namespace troupe
