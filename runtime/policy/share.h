#pragma once

#include <string>

namespace troupe {

// Whose work something is. Tenants that want more than there is get it in proportion to their weights.
struct Share {
  std::string tenant;
  double weight = 1;
};

}  // namespace troupe
