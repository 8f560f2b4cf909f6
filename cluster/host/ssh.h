#pragma once

// Other machines, through the user's own ssh.

#include <string>
#include <vector>

#include "cluster/host/process.h"
#include "cluster/host/records.h"

namespace troupe {

std::vector<std::string> ssh_command(const std::vector<std::string>& options, const std::string& destination);
std::vector<std::string> ssh_command(const std::vector<std::string>& options, const NodeConfig& node);

// As one word for the shell at the far end.
std::string shell_quoted(const std::string& text);

// Returns the last line that the script printed. Throws if it fails.
std::string run_remotely(std::vector<std::string> ssh, const std::string& script, std::string_view input = {},
                         Deadline deadline = Deadline::max());

}  // namespace troupe
