#include <spdlog/spdlog.h>

#include "cluster/command/commands.h"
#include "cluster/config/serve_flags.h"
#include "cluster/host/logs.h"
#include "cluster/launch/launch.h"
#include "runtime/common/error.h"
#include "runtime/store/disk.h"

namespace troupe {
namespace {

void run_serve(const std::vector<GivenFlag>& given) {
  ServeSetup setup;
  try {
    setup = read_serve_flags(given);
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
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
  const Command command = program.subcommand("serve", "Serve from this machine, with no nodes.yaml");
  auto& given = command.runs(run_serve);
  const auto collect = [&given](const std::string& name) {
    return [&given, name](const std::string& value) { given.push_back({name, value}); };
  };
  command.option("MODEL", "A folder, a hub id or a Triton model repository", collect("--model"));
  for (const ServeFlag& flag : serve_flags()) {
    // An option for each spelling, so that a message names the one that was typed.
    for (const std::string& name : flag.names) {
      const std::string help = name == flag.names[0] ? flag.help : "As " + flag.names[0];
      const Option option = flag.takes == ServeFlag::Takes::nothing
                                ? command.flag(name, help, [take = collect(name)] { take("true"); })
                                : command.option(name, help, collect(name)).repeated();
      if (flag.takes == ServeFlag::Takes::values) option.list();
      if (name == "--api-key") option.or_from("VLLM_API_KEY");
      if (name != flag.names[0] || flag.foreign) option.under("Other servers' options");
    }
  }
}

}  // namespace troupe
