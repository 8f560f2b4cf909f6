#include "cluster/host/supervisor.h"

#include <spdlog/spdlog.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "cluster/host/logs.h"
#include "cluster/host/operations.h"
#include "cluster/host/process.h"
#include "cluster/host/records.h"
#include "cluster/host/restart_delay.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

class Supervisor {
 public:
  explicit Supervisor(StateDir state) : state_(std::move(state)) {}

  // False once there is nothing left to do.
  bool tend() {
    for (auto& [name, child] : children_) reap(name, child);
    const std::vector<std::string> wanted = state_.wanted_nodes();
    for (const std::string& name : wanted) keep_running(name, children_[name]);
    return !wanted.empty() ||
           std::ranges::any_of(children_, [](const auto& entry) { return entry.second.pid; });
  }

  void stop_all() const {
    double grace = 0;
    for (const std::string& name : state_.installed_nodes()) {
      grace = std::max(grace, load_or_default<NodeSpec>(state_.spec(name)).shared.grace_seconds);
    }
    perform(state_, {.operation = HostOperation::stop, .grace_seconds = grace});
  }

 private:
  struct Child {
    int pid = 0;
    std::string token;  // that it was started for
    RestartDelay restart;
  };

  void reap(const std::string& name, Child& child) const {
    int status = 0;
    if (!child.pid || waitpid(child.pid, &status, WNOHANG) == 0) return;
    child.pid = 0;
    if (std::filesystem::exists(state_.wanted(name)))
      back_off(name, child, "its process " + describe_exit(status));
  }

  void back_off(const std::string& name, Child& child, const std::string& cause) const {
    spdlog::warn("node {}: {}; next start in {} ms", name, cause, child.restart.failed().count());
    // Someone may be waiting for the report that the node never made.
    if (read_if_present(state_.wanted(name)) == child.token &&
        load_or_default<NodeReport>(state_.report(name)).token != child.token) {
      save_record(state_.report(name), NodeReport{child.token, cause + "; see " + state_.log(name).string()});
    }
  }

  void keep_running(const std::string& name, Child& child) const {
    if (child.pid || lock_holder(state_.lock(name))) return;
    const auto token = read_if_present(state_.wanted(name));
    if (!token) return;
    if (*token != child.token) child = {.token = *token};  // asked for anew: no waiting
    if (!child.restart.is_over()) return;
    child.restart.started();
    try {
      const NodeSpec spec = load_or_default<NodeSpec>(state_.spec(name));
      child.pid = spawn_daemon({spec.program, "internal", "node", state_.root(), name}, state_.log(name));
      spdlog::info("started node {} as process {}", name, child.pid);
    } catch (const Error& error) {
      back_off(name, child, error.what());
    }
  }

  StateDir state_;
  std::map<std::string, Child> children_;
};

// A cluster is orphaned if the command that ran it in the foreground was killed. This then takes the change
// lock, so that no `up` runs while the nodes are stopped.
Descriptor lock_if_orphaned(const StateDir& state) {
  const auto orphaned = [&] {
    return std::filesystem::exists(state.owner_lock()) && !lock_holder(state.owner_lock());
  };
  if (!orphaned()) return Descriptor();
  Descriptor lock = try_lock_file(state.change_lock());
  return orphaned() ? std::move(lock) : Descriptor();
}

}  // namespace

void supervise(const StateDir& state) {
  catch_stop_signals();
  // With a handler, these cut a nap short.
  for (const int number : {SIGUSR1, SIGCHLD}) std::signal(number, [](int) {});
  const Descriptor lock = try_lock_file(state.supervisor_lock());
  if (!lock) return;
  std::filesystem::current_path("/");
  start_logging("supervisor", {});

  for (Supervisor supervisor(state);; nap(200ms)) {
    try {
      if (const Descriptor orphaned = lock_if_orphaned(state); orphaned || stop_requested().exchange(false)) {
        supervisor.stop_all();
        return;
      }
      if (!supervisor.tend()) return;
      rotate_log(state.supervisor_log());
    } catch (const std::exception& error) {
      spdlog::error("{}", error.what());  // such as a full disk, which must not end the supervision
    }
  }
}

void wake_supervisor(const StateDir& state) {
  if (const int running = lock_holder(state.supervisor_lock())) {
    kill(running, SIGUSR1);
    return;
  }
  const int pid =
      spawn_daemon({this_program(), "internal", "supervise", state.root()}, state.supervisor_log());
  while (!lock_holder(state.supervisor_lock()) && !has_ended(pid)) nap(5ms);
}

}  // namespace troupe
