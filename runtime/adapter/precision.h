#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/model/architecture.h"

namespace troupe {

// An adapter doesn't record the precision that it was trained on, so this goes by its base's name.
std::optional<std::string> precision_warning(std::string_view base_name, const Architecture& served);

}  // namespace troupe
