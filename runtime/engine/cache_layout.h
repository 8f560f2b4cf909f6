#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/step.h"

namespace troupe {

constexpr int pages_for(int tokens) { return (tokens + kernels::kPageTokens - 1) / kernels::kPageTokens; }

// How many pages a sequence takes. A page holds the KV of one cache group, whose layers all have one window.
struct CacheLayout {
  std::vector<int> windows = {0};  // of each group; 0: its layers see everything
  int step_tokens = 0;
  int state_pages = 0;  // of the recurrent layers, if there are any

  int groups() const { return static_cast<int>(windows.size()); }

  // The first of a group's pages that the token at `position` attends to.
  int first_page(int group, int position) const {
    return windows[group] == 0 ? 0 : std::max(position + 1 - windows[group], 0) / kernels::kPageTokens;
  }

  // The most that a sequence holds in a group: its window, and the two steps that may be in flight beyond it.
  int most_pages(int group) const {
    return windows[group] == 0 ? std::numeric_limits<int>::max() / 2
                               : pages_for(windows[group] + 2 * step_tokens) + 1;
  }

  // The most that a sequence holds in all groups, plus two recurrent states: one read and one written.
  int64_t pages_of(int tokens) const {
    int64_t pages = 2 * int64_t{state_pages};
    for (int group = 0; group < groups(); ++group) pages += std::min(pages_for(tokens), most_pages(group));
    return pages;
  }

  // The longest sequence that fits, up to `limit`.
  int longest_in(int pages, int limit) const {
    int fits = 0;
    for (int too_long = limit + 1; too_long - fits > 1;) {
      const int middle = fits + (too_long - fits) / 2;
      (pages_of(middle) <= pages ? fits : too_long) = middle;
    }
    return fits;
  }
};

}  // namespace troupe
