#pragma once

#include <string_view>

namespace troupe::http {

// The text of a file in assets/; empty if there is none of that name.
std::string_view asset(std::string_view name);

}  // namespace troupe::http
