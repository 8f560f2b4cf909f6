#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/policy/clock.h"

namespace troupe {

// How much each adapter has been asked for of late. A request's weight halves with each half-life.
class Popularity {
 public:
  explicit Popularity(Seconds half_life) : half_life_(half_life) {}

  void count(const std::string& adapter, Instant now);
  void forget(const std::string& adapter) { scores_.erase(adapter); }

  // At most `limit`, of weight `least` or more, the hottest first.
  std::vector<std::string> hottest(size_t limit, double least, Instant now);

 private:
  struct Score {
    double weight = 0;
    Instant at;
  };

  double weight_at(const Score& score, Instant now) const;

  Seconds half_life_;
  std::unordered_map<std::string, Score> scores_;
};

}  // namespace troupe
