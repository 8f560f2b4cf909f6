#pragma once

// The ways in which flags reach `cluster serve`: its command line, a --config file and LoRAX's variables.

#include "cluster/config/serve_flags.h"

namespace troupe {

// From the words after `serve`. The line overrides the file, and both override the variables.
std::vector<GivenFlag> read_serve_line(const std::vector<std::string>& words);

// Every flag, and the other servers' request fields, from their tables.
std::string serve_help();

}  // namespace troupe
