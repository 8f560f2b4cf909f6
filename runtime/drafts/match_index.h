#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/step.h"

namespace troupe {

// Finds where the last tokens of a context occur in a text, so that what follows them there can be a draft.
// A look-up takes a bounded time, however long the text.
class MatchIndex {
 public:
  // Separates texts. It matches nothing.
  static constexpr kernels::TokenId kBreak = -1;

  struct Match {
    int next = 0;  // the place of the token that follows the match
    int length = 0;
  };

  void append(std::span<const kernels::TokenId> tokens);

  const std::vector<kernels::TokenId>& text() const { return text_; }
  size_t bytes() const;
  // How many tokens before the place `next` equal the last ones of `context`.
  int length_at(int next, std::span<const kernels::TokenId> context) const;
  // Tries only the latest places that may match. Returns the longest match, and of equal ones the latest.
  Match find(std::span<const kernels::TokenId> context) const;

 private:
  // Links the places that follow the same `width` tokens, the latest first. Place 0 ends a chain.
  struct Chains {
    int width;
    std::vector<int> latest;  // by hash
    std::vector<int> earlier;

    size_t slot(std::span<const kernels::TokenId> before) const;
  };

  void link(int next);

  std::vector<kernels::TokenId> text_;
  std::array<Chains, 2> chains_{{{3}, {1}}};
};

}  // namespace troupe
