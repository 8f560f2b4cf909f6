#include "cluster/host/operations.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <set>

#include "cluster/host/logs.h"
#include "cluster/host/planning.h"
#include "cluster/host/process.h"
#include "cluster/host/ssh.h"
#include "cluster/host/supervisor.h"
#include "cluster/keys/authority.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr auto kTimeToStart = 2h;  // which may include fetching the model
constexpr auto kTimeToExit = 10s;  // beyond the grace period

void install_nodes(const StateDir& state, const HostRequest& request) {
  for (const auto& [path, bytes] : request.files) {
    if (read_if_present(state.root() / path) != bytes) write_durably(state.root() / path, bytes);
  }
  for (const NodeSpec& spec : request.specs) save_record(state.spec(spec.node.name), spec);
}

bool has_answered(const StateDir& state, const std::string& name, const std::string& token) {
  const auto report = load_record<NodeReport>(state.report(name));
  if (report && report->token == token) {
    if (!report->serving) std::filesystem::remove(state.wanted(name));  // reported, so don't restart it
    if (!report->error.empty()) fail(ErrorKind::unavailable, "node {}: {}", name, report->error);
    return true;
  }
  if (read_if_present(state.wanted(name)) != token) {
    fail(ErrorKind::unavailable, "node {} was stopped while it started", name);
  }
  return false;
}

// Only a live process can answer a new token, so one that was just killed never passes for ready.
void start_nodes(const StateDir& state, const HostRequest& request) {
  LogFollower logs(state);
  const std::string token = random_hex(8);
  for (const std::string& name : request.names) write_durably(state.wanted(name), token);
  wake_supervisor(state);
  const Deadline deadline = from_now(kTimeToStart);
  Deadline reminder = from_now(30s);
  for (std::vector<std::string> waiting = request.names; !waiting.empty();) {
    nap(20ms);
    throw_if_stop_requested();
    if (has_passed(deadline)) fail(ErrorKind::unavailable, "node {} does not answer", waiting[0]);
    if (has_passed(reminder)) {
      spdlog::info("waiting for {}", fmt::join(waiting, ", "));
      reminder = from_now(30s);
    }
    std::erase_if(waiting, [&](const std::string& name) { return has_answered(state, name, token); });
    if (request.show_logs) logs.show_news();
    if (!lock_holder(state.supervisor_lock())) wake_supervisor(state);
  }
}

// A second request to stop, such as another Ctrl-C, ends the grace period.
void stop_nodes(const StateDir& state, const HostRequest& request) {
  const Deadline deadline = from_now(in_milliseconds(request.grace_seconds) + kTimeToExit);
  std::set<int> ending;
  int supervisor = 0;
  while (true) {
    for (const std::string& name : request.names.empty() ? state.installed_nodes() : request.names) {
      std::filesystem::remove(state.wanted(name));
      const int pid = lock_holder(state.lock(name));
      if (pid && ending.insert(pid).second) {
        kill(pid, SIGTERM);
        kill(pid, SIGCONT);
      }
      // A device's process ends with its node, but may outlast one that is killed.
      for (int slot = 0; std::filesystem::exists(state.device_lock(name, slot)); ++slot) {
        if (const int device = lock_holder(state.device_lock(name, slot))) ending.insert(device);
      }
    }
    // An idle supervisor ends by itself, once it has reaped its nodes.
    if (!state.wanted_nodes().empty()) {
      ending.erase(std::exchange(supervisor, 0));
    } else if (const int pid = lock_holder(state.supervisor_lock()); pid && pid != getpid()) {
      ending.insert(supervisor = pid);
      kill(pid, SIGCONT);
      kill(pid, SIGUSR1);
    }
    std::erase_if(ending, has_ended);
    if (ending.empty()) return;
    if (has_passed(deadline + kTimeToExit)) {
      fail(ErrorKind::unavailable, "process {} does not end, even when killed", *ending.begin());
    }
    for (const int pid : ending) {
      const bool overdue =
          pid == supervisor ? has_passed(deadline + 2s) : has_passed(deadline) || stop_requested();
      if (overdue) kill(pid, SIGKILL);
    }
    nap(10ms);
  }
}

}  // namespace

std::vector<PlannedNode> perform(const StateDir& state, const HostRequest& request) {
  switch (request.operation) {
    case HostOperation::plan:
      return plan_nodes(state, request.specs);
    case HostOperation::install:
      install_nodes(state, request);
      break;
    case HostOperation::start:
      start_nodes(state, request);
      break;
    case HostOperation::stop:
      stop_nodes(state, request);
      break;
    case HostOperation::forget:
      stop_nodes(state, request);
      for (const std::string& name : request.names) std::filesystem::remove_all(state.folder(name));
      break;
  }
  return {};
}

std::vector<PlannedNode> perform(const HostAccess& host, const HostRequest& request) {
  if (host.local()) return perform(StateDir(host.state_dir), request);
  const std::string line = run_remotely(
      host.ssh,
      fmt::format("exec {} internal host {}", shell_quoted(host.program), shell_quoted(host.state_dir)),
      encode_record(request));
  auto reply = decode_record<HostReply>(line, "the reply from " + host.ssh.back());
  if (!reply.error.empty()) fail(ErrorKind::unavailable, "on {}: {}", host.ssh.back(), reply.error);
  return std::move(reply.nodes);
}

void answer_host_request(const StateDir& state) {
  std::signal(SIGPIPE, SIG_IGN);  // a lost connection must not leave the work half done
  HostReply reply;
  try {
    std::string line;
    std::getline(std::cin, line);
    reply.nodes = perform(state, decode_record<HostRequest>(line, "the request"));
  } catch (const std::exception& error) {
    reply.error = error.what();
  }
  std::cout << '\n' << encode_record(reply);
}

}  // namespace troupe
