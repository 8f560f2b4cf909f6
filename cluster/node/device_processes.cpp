#include "cluster/node/device_processes.h"

#include <spawn.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "actors/protocol/process_names.h"
#include "cluster/host/logs.h"
#include "cluster/node/node_settings.h"
#include "runtime/common/error.h"
#include "runtime/common/spawn.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

NodeSettings settings_of_device(const StateDir& state, const NodeSpec& spec, int slot) {
  NodeSettings settings = settings_of(state, spec);
  settings.name = device_process_name(spec.node.name, slot);
  settings.port = settings.transfer_port = 0;
  settings.front = settings.standby = false;
  settings.workers = std::vector{settings.workers.at(slot)};
  settings.groups = std::vector{settings.groups.at(slot)};
  // Only leaders cache adapters.
  settings.host_cache_bytes /= std::max<int64_t>(1, std::ranges::count(spec.seats, 0, &GroupSeat::index));
  return settings;
}

// A process that was killed may take a while to give its GPU's memory back.
Descriptor await_lock(const std::filesystem::path& file) {
  for (const Deadline deadline = from_now(1min); !has_passed(deadline); nap(20ms)) {
    if (Descriptor lock = try_lock_file(file)) return lock;
  }
  fail(ErrorKind::unavailable, "its earlier process, {}, does not end", lock_holder(file));
}

[[noreturn]] void serve_device(const StateDir& state, const std::string& node_name, int slot) {
  const auto spec = decode_record<NodeSpec>(read_if_present(state.spec(node_name)).value_or(""), "its spec");
  start_logging(device_process_name(node_name, slot), spec.shared);
  const Descriptor lock = await_lock(state.device_lock(node_name, slot));
  const Node node(settings_of_device(state, spec, slot));
  if (!node.wait_until_ready(kTimeToJoin))
    fail(ErrorKind::unavailable, "the head does not answer, or its group does not form");
  for (;; nap(1s)) {
    if (!spec.foreground) follow_rotated_log(state.log(node_name));
    set_log_level(load_record<NodeSpec>(state.spec(node_name)).value_or(spec).shared);
  }
}

}  // namespace

bool needs_device_processes(const NodeSpec& spec) {
  return spec.seats.size() > 1 &&
         std::ranges::count(spec.node.devices, "cpu") < std::ssize(spec.node.devices);
}

DeviceProcesses::DeviceProcesses(StateDir state, NodeSpec spec)
    : state_(std::move(state)), spec_(std::move(spec)), processes_(spec_.node.devices.size()) {}

DeviceProcesses::~DeviceProcesses() {
  std::erase_if(processes_, [](const Process& process) { return process.pid == 0; });
  for (const Process& process : processes_) kill(process.pid, SIGKILL);
  for (const Process& process : processes_) waitpid(process.pid, nullptr, 0);
}

void DeviceProcesses::tend(bool has_served) {
  for (int slot = 0; slot < std::ssize(processes_); ++slot) {
    Process& process = processes_[slot];
    if (const auto cause = reap(slot)) {
      const std::string& device = spec_.node.devices[slot];
      if (!has_served) fail(ErrorKind::unavailable, "{}: {}", device, *cause);
      spdlog::warn("{}: {}; next start in {} ms", device, *cause, process.restart.failed().count());
    }
    if (!process.pid && process.restart.is_over()) start(slot);
  }
}

void DeviceProcesses::start(int slot) {
  const std::string& node = spec_.node.name;
  const std::string name = device_process_name(node, slot);
  Process& process = processes_[slot];
  std::filesystem::remove(state_.device_failure(node, slot));
  process.restart.started();
  const std::vector<std::string> command = {spec_.program, "internal", "device", state_.root(), name};
  process.pid = spec_.foreground
                    ? spawn(command, {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}, POSIX_SPAWN_SETSID)
                    : spawn_daemon(command, state_.log(node));
  spdlog::info("started {} for {} as process {}", name, spec_.node.devices[slot], process.pid);
}

std::optional<std::string> DeviceProcesses::reap(int slot) {
  int& pid = processes_[slot].pid;
  int status = 0;
  if (!pid || waitpid(pid, &status, WNOHANG) == 0) return std::nullopt;
  pid = 0;
  const std::string log = spec_.foreground ? "" : "; see " + state_.log(spec_.node.name).string();
  return read_if_present(state_.device_failure(spec_.node.name, slot))
      .value_or(fmt::format("its process {}{}", describe_exit(status), log));
}

int run_device(const StateDir& state, const std::string& name) {
  const std::string node(node_of(name));
  // A signal to all of a service's processes must leave the node time to finish its requests.
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) std::signal(number, SIG_IGN);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != lock_holder(state.lock(node))) return 1;  // the node has ended already
  const int slot = std::stoi(name.substr(node.size() + 1));
  try {
    serve_device(state, node, slot);
  } catch (const std::exception& error) {
    write_durably(state.device_failure(node, slot), error.what());
    return 1;
  }
}

}  // namespace troupe
