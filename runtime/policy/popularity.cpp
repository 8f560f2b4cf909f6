#include "runtime/policy/popularity.h"

#include <algorithm>
#include <cmath>

namespace troupe {

double Popularity::weight_at(const Score& score, Instant now) const {
  return score.weight * std::exp2((score.at - now) / half_life_);
}

void Popularity::count(const std::string& adapter, Instant now) {
  Score& score = scores_.try_emplace(adapter, Score{0, now}).first->second;
  score = {weight_at(score, now) + 1, now};
}

std::vector<std::string> Popularity::hottest(size_t limit, double least, Instant now) {
  constexpr double kForgotten = 1.0 / 16;
  std::vector<std::pair<double, const std::string*>> ranked;
  for (auto each = scores_.begin(); each != scores_.end();) {
    const double weight = weight_at(each->second, now);
    if (weight >= std::max(least, kForgotten)) ranked.emplace_back(weight, &each->first);
    each = weight < kForgotten ? scores_.erase(each) : std::next(each);
  }
  limit = std::min(limit, ranked.size());
  std::partial_sort(ranked.begin(), ranked.begin() + limit, ranked.end(), [](const auto& a, const auto& b) {
    return a.first != b.first ? a.first > b.first : *a.second < *b.second;
  });
  std::vector<std::string> names(limit);
  for (size_t i = 0; i < limit; ++i) names[i] = *ranked[i].second;
  return names;
}

}  // namespace troupe
