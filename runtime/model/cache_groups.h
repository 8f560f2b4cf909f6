#pragma once

#include "runtime/model/architecture.h"

namespace troupe {

// Gives each attention layer, by its window and its heads, a cache group and a place in that group's pages.
void assign_cache_groups(Architecture& model);

}  // namespace troupe
