#pragma once

#include <random>

#include "runtime/request/draft_source.h"

namespace troupe::test {

// Knows the sequence to come, and is sure of drafts of any length that go wrong at any place.
class RandomDrafts final : public DraftSource {
 public:
  RandomDrafts(std::vector<kernels::TokenId> whole, int vocab, uint64_t seed)
      : whole_(std::move(whole)), vocab_(vocab), random_(seed) {}

  Proposal propose(std::span<const kernels::TokenId> tokens, int most) override {
    Proposal proposal{.chance = 1};
    const size_t end = tokens.size() + random_() % (std::min(most, 9) + 1);
    for (size_t at = tokens.size(); at < end; ++at) {
      const bool right = at < whole_.size() && random_() % 5 != 0;
      proposal.tokens.push_back(right ? whole_[at] : static_cast<kernels::TokenId>(random_() % (vocab_ + 1)));
    }
    return proposal;
  }

 private:
  std::vector<kernels::TokenId> whole_;
  int vocab_;
  std::mt19937_64 random_;
};

}  // namespace troupe::test
