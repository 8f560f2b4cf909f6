#pragma once

#include "runtime/model/architecture.h"

namespace troupe {

// Gives each layer, by its window, a cache group and a place in that group's pages.
void assign_cache_groups(Architecture& model);

}  // namespace troupe
