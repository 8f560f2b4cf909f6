// Which of a name's live versions answers. There is at least one.
#pragma once

#include <algorithm>

#include "actors/protocol/basics.h"

namespace troupe {

// The one with the most traffic. It stands for the name where there is no request, as in a blend.
inline const wire::Version& busiest(const wire::Versions& live) {
  return *std::ranges::max_element(live.versions, {},
                                   [](const wire::Version& each) { return each.adapter.traffic; });
}

// `lot` is from 0 to 1. The versions are in order, so when the newer one's share grows, a user who had it
// keeps it.
inline const wire::Version& draw(const wire::Versions& live, double lot) {
  for (const wire::Version& version : live.versions) {
    if ((lot -= version.adapter.traffic) < 0) return version;
  }
  return live.versions.back();
}

}  // namespace troupe
