#include "cluster/host/ssh.h"

#include "runtime/common/error.h"

namespace troupe {

std::vector<std::string> ssh_command(const std::vector<std::string>& options,
                                     const std::string& destination) {
  // Of two values for an option ssh takes the first, so the user's win.
  std::vector<std::string> command = {"ssh"};
  command.insert(command.end(), options.begin(), options.end());
  command.insert(command.end(), {"-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=5",
                                 "--", destination});
  return command;
}

std::vector<std::string> ssh_command(const std::vector<std::string>& options, const NodeConfig& node) {
  return ssh_command(options, node.ssh.empty() ? node.host : node.ssh);
}

std::string shell_quoted(const std::string& text) {
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::string run_remotely(std::vector<std::string> ssh, const std::string& script, std::string_view input,
                         Deadline deadline) {
  const std::string destination = ssh.back();
  ssh.push_back("sh -c " + shell_quoted(script));
  const CommandResult result = run_command(ssh, input, deadline);
  if (!result.failure.empty()) fail(ErrorKind::unavailable, "ssh to {} {}", destination, result.failure);
  return result.last_line();
}

}  // namespace troupe
