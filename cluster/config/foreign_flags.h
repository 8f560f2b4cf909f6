#pragma once

#include "cluster/config/serve_flags.h"

namespace troupe {

// Those that are not needed, then those that are refused. Flags with one reason stand together.
std::vector<ServeFlag> flags_that_set_nothing();

}  // namespace troupe
