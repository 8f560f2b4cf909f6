#pragma once

#include <string>
#include <string_view>

namespace troupe {

// A config's own words, cut short and made unable to steer a terminal or forge a log line.
std::string printable(std::string_view text);

}  // namespace troupe
