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

// A step's time is taken to be that of reading the weights, plus that of each row's arithmetic. It is counted
// in rows.
struct StepCosts {
  double rows_per_read = 0;  // so many rows take as long as the reading; 0: no drafts
  bool replays = false;      // an accepted token passes through the model once more
  double rows_per_key = 0;   // what each token of its context adds to a row
  double rows_of_drain = 0;  // for which the device stands idle, if a step can't be launched ahead
};

// The chance of each of a draft's tokens, if those before it are right.
using Chances = std::vector<float>;

struct DraftOffer {
  Chances chances;
  int context = 0;
};

// A step without its drafts.
struct StepLoad {
  int requests = 1;
  int rows = requests;
  bool shared = false;  // by several tenants
};

// A draft token is taken if it speeds its request up by a greater part than it slows all the step's requests
// down, together.
class DraftLengths {
 public:
  explicit DraftLengths(StepCosts costs) : costs_(costs) {}

  // The most draft tokens in a step that has so many other rows.
  int spare_rows(int busy_rows) const;
  // A length for each draft, at most `room` in all.
  std::vector<int> choose(std::span<const DraftOffer> drafts, StepLoad load, int room) const;
  // How much of the draft pays for itself, given that its step can't be launched ahead.
  int worthwhile(const DraftOffer& draft, StepLoad load) const;

 private:
  double row_of(const DraftOffer& draft) const { return 1 + costs_.rows_per_key * draft.context; }

  StepCosts costs_;
};

}  // namespace troupe
