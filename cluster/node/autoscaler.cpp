#include "cluster/node/autoscaler.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "cluster/host/operations.h"
#include "cluster/host/process.h"
#include "cluster/keys/join_token.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

void fill_in(std::string& word, std::string_view placeholder, const std::string& value) {
  for (size_t at = 0; (at = word.find(placeholder, at)) != std::string::npos; at += value.size()) {
    word.replace(at, placeholder.size(), value);
  }
}

// A machine that fails costs a line in the log, and nothing more. Returns whether it went well.
template <class Work>
bool attempt(Work work) {
  try {
    work();
    return true;
  } catch (const std::exception& error) {
    spdlog::error("autoscaling: {}", error.what());
    return false;
  }
}

bool perform_on(const Member& member, HostOperation operation) {
  return attempt([&] { perform(member.access, {operation, {member.name}}); });
}

}  // namespace

Autoscaler::Autoscaler(StateDir state, const NodeSpec& head)
    : state_(std::move(state)),
      config_(*head.head->autoscale),
      join_address_{head.node.host, head.head->join_port} {}

Autoscaling Autoscaler::hooks() {
  Autoscaling hooks;
  hooks.options = {.min_workers = config_.min_workers,
                   .max_workers = config_.max_workers,
                   .queue_delay = Seconds(config_.queue_delay_seconds),
                   .pool_pressure = config_.pool_pressure,
                   .up_after = Seconds(config_.up_after_seconds),
                   .down_after = Seconds(config_.down_after_seconds),
                   .start_timeout = Seconds(config_.start_timeout_seconds)};
  hooks.start_node = [this] {
    bool started = false;
    attempt([&] {
      started = std::ranges::any_of(standby_nodes(),
                                    [this](const Member& member) { return start_standby(member); }) ||
                rent();
    });
    return started;
  };
  hooks.stop_node = [this](const std::string& name) { attempt([&] { stop(name); }); };
  return hooks;
}

void Autoscaler::release_all() const {
  std::error_code none;
  for (const auto& entry : std::filesystem::directory_iterator(state_.rented_nodes(), none)) {
    attempt([&] { stop(entry.path().filename()); });
  }
}

std::vector<Member> Autoscaler::standby_nodes() const {
  auto members = load_or_default<HeadPlan>(state_.head_plan()).members;
  std::erase_if(members, [](const Member& member) { return !member.standby; });
  return members;
}

bool Autoscaler::start_standby(const Member& member) const {
  bool idle = false;
  attempt([&] {
    idle = std::ranges::any_of(perform(member.access, {HostOperation::plan}), [&](const PlannedNode& node) {
      return node.spec.node.name == member.name && !node.running;
    });
  });
  if (!idle) return false;
  spdlog::info("autoscaling: starting {}", member.name);
  if (perform_on(member, HostOperation::start)) return true;
  perform_on(member, HostOperation::stop);
  return false;
}

bool Autoscaler::rent() const {
  if (config_.start.empty()) return false;
  const std::string name = "auto-" + random_hex(3);
  const auto life = in_whole_seconds(config_.start_timeout_seconds);
  const auto token = JoinToken::mint({state_.authority(), state_.authority_key()}, join_address_, life, true);
  spdlog::info("autoscaling: asking for {}", name);
  write_durably(state_.rented_nodes() / name, "");  // first, so that no crash loses track of a machine
  if (run(config_.start, name, token.text())) return true;
  stop(name);
  return false;
}

void Autoscaler::stop(const std::string& name) const {
  spdlog::info("autoscaling: stopping {}", name);
  for (const Member& member : standby_nodes()) {
    if (member.name == name) perform_on(member, HostOperation::stop);
  }
  const std::filesystem::path rented = state_.rented_nodes() / name;
  if (std::filesystem::exists(rented) && !config_.stop.empty() && run(config_.stop, name, "")) {
    std::filesystem::remove(rented);
  }
}

bool Autoscaler::run(std::vector<std::string> command, const std::string& name,
                     const std::string& token) const {
  for (std::string& word : command) {
    fill_in(word, "{name}", name);
    fill_in(word, "{token}", token);
  }
  return attempt([&] {
    const std::string failure =
        run_command(command, {}, from_now(in_milliseconds(config_.start_timeout_seconds))).failure;
    if (!failure.empty()) fail(ErrorKind::unavailable, "{} {}", command[0], failure);
  });
}

}  // namespace troupe
