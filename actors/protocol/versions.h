// Which of a name's live versions answers. There is at least one.
#pragma once

#include <algorithm>

#include "actors/protocol/messages.h"

namespace troupe {

// For what is no request, such as a blend's part.
inline const wire::Version& busiest(const wire::Versions& live) {
  return *std::ranges::max_element(live.versions, {},
                                   [](const wire::Version& each) { return each.adapter.traffic; });
}

// `lot` is from 0 to 1. The versions are in order, so as the newer one's share grows, nobody moves back from
// it.
inline const wire::Version& draw(const wire::Versions& live, double lot) {
  for (const wire::Version& version : live.versions) {
    if ((lot -= version.adapter.traffic) < 0) return version;
  }
  return live.versions.back();
}

}  // namespace troupe
