#pragma once

#include <string>
#include <string_view>

namespace troupe {

// For quoting untrusted text in a message. Cuts it short and replaces its control characters, so that it
// can't steer a terminal or forge a log line.
std::string printable(std::string_view text);

}  // namespace troupe
