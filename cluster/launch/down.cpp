#include <spdlog/spdlog.h>

#include <algorithm>

#include "cluster/host/operations.h"
#include "cluster/launch/launch.h"
#include "cluster/launch/session.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

// Asks the head, which also reaches the nodes that joined by themselves. If that fails, signals follow.
void shut_down_in_order(const StateDir& state, const Member& head, double grace_seconds) {
  const bool stopped = head.access.local() && !lock_holder(state.lock(head.name));
  try {
    // With several heads, another may lead.
    if (stopped && load_or_default<NodeSpec>(state.spec(head.name)).heads.size() < 2) return;
    const client::Client client(state.root());
    await_call([&](auto done) { client.shut_down(in_milliseconds(grace_seconds), std::move(done)); });
  } catch (const std::exception& error) {
    spdlog::debug("no orderly shutdown: {}", error.what());
  }
}

}  // namespace

void bring_down(const StateDir& state, std::optional<double> grace_seconds) {
  const auto record = load_record<ClusterRecord>(state.record());
  HostRequest stop{
      .operation = HostOperation::stop,
      .grace_seconds = grace_seconds.value_or(record ? record->grace_seconds : SharedConfig().grace_seconds)};
  std::vector<HostAccess> others;
  if (record && !record->members.empty()) {
    if (stop.grace_seconds > 0)
      spdlog::info("stopping; running requests have {} s to finish", stop.grace_seconds);
    shut_down_in_order(state, record->members[0], stop.grace_seconds);
    for (const Member& member : record->members) {
      const auto is_same = [&](const HostAccess& known) { return known.is(member.access); };
      if (!member.access.local() && std::ranges::none_of(others, is_same)) others.push_back(member.access);
    }
  }
  perform(state, stop);
  stop_requested() = false;  // a second signal hurries this machine, and must not cut off the others
  for_all_at_once(others, [&](const HostAccess& host) { perform(host, stop); });
  std::filesystem::remove(state.client_record());
  std::filesystem::remove(state.record());
}

void drain_node(const client::Client& client, const StateDir& state, const std::string& name) {
  const auto load = [&] { return load_or_default<ClusterRecord>(state.record()); };
  await_drain(client, name, /*listed=*/std::ranges::count(load().members, name, &Member::name) > 0);
  auto record = load();
  const auto member = std::ranges::find(record.members, name, &Member::name);
  if (member == record.members.end()) return;  // it joined by itself, and ends by itself
  member->drained = true;
  save_record(state.record(), record);
  perform(member->access,
          {.operation = HostOperation::stop, .names = {name}, .grace_seconds = record.grace_seconds});
}

}  // namespace troupe
