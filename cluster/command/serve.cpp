#include <spdlog/spdlog.h>

#include <cstdlib>

#include "cluster/command/commands.h"
#include "cluster/config/serve_line.h"
#include "cluster/host/logs.h"
#include "cluster/launch/launch.h"
#include "runtime/common/error.h"
#include "runtime/store/disk.h"

namespace troupe {
namespace {

std::vector<std::string> names_of_flags() {
  std::vector<std::string> names;
  for (const ServeFlag& flag : serve_flags()) {
    if (flag.fate <= ServeFlag::Fate::honoured) std::ranges::copy(flag.names, std::back_inserter(names));
  }
  return names;
}

void run_serve(const std::vector<std::string>& words) {
  if (std::ranges::any_of(words,
                          [](const std::string& word) { return word == "-h" || word.starts_with("--help"); }))
    return fmt::print("{}", serve_help());
  ServeSetup setup;
  try {
    setup = read_serve_flags(read_serve_line(words));
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
  for (const auto& [name, value] : setup.environment) setenv(name.c_str(), value.c_str(), 1);
  ClusterConfig& config = setup.config;
  start_logging("cluster", config.shared);
  for (const std::string& note : setup.notes) spdlog::info("{}", note);

  std::optional<ScratchFolder> scratch;
  if (config.state_dir.empty())
    config.state_dir = scratch.emplace(std::filesystem::temp_directory_path()).path();
  spdlog::info("other commands take {} in place of nodes.yaml", config.state_dir.string());
  bring_up(config, false);
}

}  // namespace

void add_serve_command(const Command& program) {
  program.subcommand("serve", "Serve from this machine, with no nodes.yaml", {run_serve, names_of_flags});
}

}  // namespace troupe
