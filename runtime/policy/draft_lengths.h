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

// A step's time is modelled as reading the weights once, plus each row's arithmetic. The unit is the time of
// one row.
struct StepCosts {
  double rows_per_read = 0;  // the time of reading the weights; 0 turns drafts off
  bool replays = false;      // an accepted token passes through the model once more
  double rows_per_key = 0;   // what each token of context adds to a row's time
  double rows_of_drain = 0;  // how long the device idles if a step can't be launched ahead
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

// A draft token makes the step longer for every request in it. It is taken if its own request's relative gain
// in speed is more than the relative losses of all requests added up.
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
