// up, down, drain, token, join, run and backup.

#include <sys/stat.h>
#include <unistd.h>

#include "cluster/command/commands.h"
#include "cluster/host/logs.h"
#include "cluster/host/process.h"
#include "cluster/host/records.h"
#include "cluster/keys/join_token.h"
#include "cluster/launch/launch.h"
#include "cluster/node/foreground.h"
#include "runtime/common/error.h"
#include "runtime/engine/memory_plan.h"
#include "runtime/store/store.h"

namespace troupe {
namespace {

struct ClusterArguments {
  std::string file;
  std::string subject;  // a node, or a folder
  std::optional<double> seconds;
  bool detach = false;
  bool standby = false;

  StateDir state() const { return StateDir(read_state_dir(file)); }
};

Command::Take seconds_into(std::optional<double>& seconds) {
  return [&seconds](const std::string& text) { seconds = parse_duration(text); };
}

// Root could change a service's cluster, but would leave files that the service can't read.
void require_owner(const StateDir& state) {
  struct stat record {};
  if (stat(state.record().c_str(), &record) == 0 && record.st_uid != geteuid()) {
    fail(ErrorKind::forbidden, "another user started this cluster; run the command as the owner of {}",
         state.record().string());
  }
}

void run_up(const ClusterArguments& arguments) {
  const ClusterConfig config = read_config(arguments.file);
  require_owner(StateDir(config.state_dir));
  start_logging("cluster", config.shared);
  bring_up(config, arguments.detach);
}

void run_down(const ClusterArguments& arguments) {
  catch_stop_signals();
  bring_down(arguments.state(), arguments.seconds);
}

void run_drain(const ClusterArguments& arguments) {
  require_owner(arguments.state());
  drain_node(connect_to_cluster(arguments.file), arguments.state(), arguments.subject);
  fmt::print("drained {}\n", arguments.subject);
}

void run_token(const ClusterArguments& arguments) {
  const StateDir state = arguments.state();
  const auto record = load_record<ClusterRecord>(state.record());
  if (!record) fail(ErrorKind::unavailable, "the cluster is not running, or `cluster up` did not start it");
  const auto life = in_whole_seconds(arguments.seconds.value_or(3600));
  const Authority authority(state.authority(), state.authority_key());
  fmt::print("{}\n", JoinToken::mint(authority, record->join_address, life, arguments.standby).text());
}

void run_backup(const ClusterArguments& arguments) {
  const StoreTotals totals = back_up_cluster(arguments.state(), absolute_from({}, arguments.subject));
  fmt::print("copied {} names and {} to {}\n", totals.names, describe_bytes(totals.bytes), arguments.subject);
}

void run_join(const JoinOptions& given) {
  JoinOptions options = given;
  if (options.node.name.empty()) {
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    options.node.name = host;
  }
  check_node_name(options.node.name);
  if (options.state_dir.empty()) options.state_dir = absolute_from({}, ".troupe/joined/" + options.node.name);
  join_cluster(options);
}

void add_join_command(const Command& program) {
  using Text = const std::string&;
  const Command join = program.subcommand("join", "Add this machine to a cluster whose file doesn't list it");
  JoinOptions& options = join.runs(run_join);
  NodeConfig& node = options.node;
  node.host.clear();
  join.option("token", "From `cluster token`; not needed to start again", options.token)
      .or_from("TROUPE_JOIN_TOKEN");
  join.option("--name", "The node's name; default: the machine's", node.name);
  join.option("--host", "Where other nodes reach it; default: its address towards the head",
              [&](Text text) { check_host(node.host = text); });
  join.option("--devices", "Such as cuda:0,cuda:1 or cpu; default: auto",
              [&](Text text) { node.devices = parse_devices({text}); });
  join.option("--pool", "KV cache and adapters of each worker",
              [&](Text text) { node.pool_bytes = parse_size(text); });
  join.option("--host-cache", "Adapters in RAM",
              [&](Text text) { node.host_cache_bytes = parse_size(text); });
  join.option("--threads", "Of each CPU worker", number_into(node.threads, 1, 4096));
  join.option("--port", "For actors; default: any", number_into(node.port, 0, UINT16_MAX));
  join.option("--transfer-port", "For weights; default: any", number_into(node.transfer_port, 0, UINT16_MAX));
  join.option("--model", "This machine's copy of the base model",
              [&](Text text) { options.model = locate_model(text, {}); });
  join.option("--state-dir", "Default: .troupe/joined/NAME",
              [&](Text text) { options.state_dir = absolute_from({}, text); });
  join.flag("--detach,-d", "Exit once the node serves, and leave it running", options.detach);
}

void add_run_command(const Command& program) {
  using Text = const std::string&;
  const Command run =
      program.subcommand("run", "Run one node of the file in the foreground, as in a container");
  ForegroundOptions& options = run.runs(run_in_foreground);
  run.option("nodes.yaml", "The cluster's file", [&](Text text) { options.file = absolute_from({}, text); })
      .required();
  run.option("--node", "Its name in the file", options.node).or_from("TROUPE_NODE").required();
  run.option("--name", "Runs a replica of that node, under this name",
             [&](Text text) { check_node_name(options.name = text); })
      .or_from("TROUPE_NAME");
  run.option("--host", "This machine's address, on which it listens; default: the file's",
             [&](Text text) { check_host(options.host = text); })
      .or_from("TROUPE_HOST");
  run.option("--keys", "A folder with ca.crt, tls.crt and tls.key; default: it makes its own",
             [&](Text text) { options.keys_folder = absolute_from({}, text); })
      .or_from("TROUPE_KEYS");
  run.option("--probes", "Such as 0.0.0.0:8081, for /health/started, /health/ready and /health/live",
             [&](Text text) { options.probes = parse_address(text); })
      .or_from("TROUPE_PROBES");
}

}  // namespace

void add_cluster_commands(const Command& program) {
  const auto add = [&](const std::string& name, const std::string& description, auto action) {
    const Command command = program.subcommand(name, description);
    ClusterArguments& arguments = command.runs(action);
    take_cluster(command, arguments.file);
    return std::pair<Command, ClusterArguments&>(command, arguments);
  };
  {
    const auto [command, arguments] = add("up", "Make the cluster match the file", run_up);
    command.flag("--detach,-d", "Exit once every worker serves, and leave the cluster running",
                 arguments.detach);
  }
  {
    const auto [command, arguments] = add("down", "Finish running requests and stop every process", run_down);
    command.option("--grace", "How long requests may take; default: the file's",
                   seconds_into(arguments.seconds));
  }
  {
    const auto [command, arguments] = add("drain", "Move a node's requests away and stop it", run_drain);
    command.option("node", "The node's name", arguments.subject).required();
  }
  {
    const auto [command, arguments] =
        add("token", "Print a token with which one machine can join", run_token);
    command.option("--valid-for", "Default: 1h", seconds_into(arguments.seconds));
    command.flag("--standby", "Autoscaling may stop the node", arguments.standby);
  }
  add_join_command(program);
  add_run_command(program);
  {
    const auto [command, arguments] =
        add("backup", "Copy the adapter store, even while it is in use", run_backup);
    command.option("folder", "A new folder", arguments.subject).required();
  }
}

}  // namespace troupe
