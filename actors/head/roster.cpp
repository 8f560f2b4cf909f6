#include "actors/head/roster.h"

#include <algorithm>
#include <climits>

#include "actors/protocol/process_names.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

// What a group's shards have together. A worker that is in no group stands for itself.
class Groups {
 public:
  void add(const wire::Member& member) {
    for (const wire::WorkerCard& card : member.workers) {
      Group& group = groups_[card.group];
      group.ready += member.state == wire::NodeState::ready;
      group.max_context = std::min(group.max_context, card.max_context);
    }
  }

  bool takes_requests(const wire::Member& member, const wire::WorkerCard& card) const {
    return member.state == wire::NodeState::ready && card.shard == 0 &&
           (card.shards == 1 || groups_.at(card.group).ready == card.shards);
  }

  int max_context(const wire::WorkerCard& card) const {
    return card.shards == 1 ? card.max_context : groups_.at(card.group).max_context;
  }

 private:
  struct Group {
    int ready = 0;
    int max_context = INT_MAX;
  };
  std::map<std::string, Group> groups_;
};

Groups groups_of(const std::map<std::string, Roster::Node>& nodes) {
  Groups groups;
  for (const auto& [peer, node] : nodes) groups.add(node.member);
  return groups;
}

bool has_shards(const wire::Member& member) {
  return std::ranges::any_of(member.workers, [](const wire::WorkerCard& card) { return card.shards > 1; });
}

}  // namespace

bool leads(const wire::Member& member) {
  return std::ranges::count(member.workers, 0, &wire::WorkerCard::shard) > 0;
}

bool any_serves_without(const std::map<std::string, wire::Member>& members, std::string_view node) {
  Groups groups;
  for (const auto& [name, member] : members) {
    if (node_of(name) != node) groups.add(member);
  }
  for (const auto& [name, member] : members) {
    for (const wire::WorkerCard& card : member.workers) {
      if (node_of(name) != node && groups.takes_requests(member, card)) return true;
    }
  }
  return false;
}

void Roster::reopen_groups() {
  const Groups groups = groups_of(nodes_);
  for (const auto& [peer, node] : nodes_) {
    for (size_t slot = 0; slot < node.workers.size(); ++slot) {
      placement_.set_open(node.workers[slot], groups.takes_requests(node.member, node.member.workers[slot]));
      placement_.set_max_context(node.workers[slot], groups.max_context(node.member.workers[slot]));
    }
  }
}

std::optional<int> Roster::max_context() const {
  const Groups groups = groups_of(nodes_);
  std::optional<int> highest;
  for (const auto& [peer, node] : nodes_) {
    for (const auto& card : node.member.workers)
      highest = std::max(highest.value_or(0), groups.max_context(card));
  }
  return highest;
}

void Roster::update(const wire::Member& member) {
  // A head that has restarted is the same peer.
  if (const Node* old = find(member.peer); old && old->member.workers != member.workers) remove(member.peer);
  const auto [entry, is_new] = nodes_.try_emplace(member.peer);
  Node& node = entry->second;
  if (is_new) {
    node = {member, ++last_id_};
    peers_[node.id] = member.peer;
    node.reports.resize(member.workers.size());
    for (const wire::WorkerCard& card : member.workers) {
      const WorkerId id =
          placement_.add_worker(node.id, {card.max_running, card.pool_tokens, card.max_context});
      addresses_[id] = {member.peer, static_cast<int>(node.workers.size()), card.pool_tokens};
      node.workers.push_back(id);
    }
  }
  node.member.state = member.state;
  if (has_shards(node.member)) return reopen_groups();
  for (const WorkerId id : node.workers) placement_.set_open(id, serves(node.member));
}

void Roster::remove(const std::string& peer) {
  const auto entry = nodes_.extract(peer);
  if (!entry) return;
  peers_.erase(entry.mapped().id);
  for (const WorkerId id : entry.mapped().workers) {
    placement_.remove_worker(id);
    addresses_.erase(id);
  }
  if (has_shards(entry.mapped().member)) reopen_groups();
}

void Roster::report(const std::string& peer, wire::WorkerReport report) {
  const auto node = nodes_.find(peer);
  if (node == nodes_.end()) return;
  if (static_cast<size_t>(report.slot) >= node->second.workers.size()) {
    refuse("a report from worker {} of node '{}', which has no such worker", report.slot,
           node->second.member.name);
  }
  const WorkerId id = node->second.workers[report.slot];
  placement_.set_load(id, {report.running + report.waiting, report.queued_tokens});
  for (const auto& [content, held] : std::exchange(report.changes, {}))
    placement_.set_resident(id, content, held);
  node->second.reports[report.slot] = report;
}

void Roster::clear_loads() {
  for (const auto& [id, address] : addresses_) placement_.set_load(id, {});
}

const Roster::Node* Roster::find(const std::string& peer) const {
  const auto found = nodes_.find(peer);
  return found == nodes_.end() ? nullptr : &found->second;
}

wire::WorkerAddress Roster::place(const wire::Place& request, std::span<const NodeId> cached_on,
                                  Instant now) {
  Demand demand{request.content, request.bytes, request.tokens, request.prefixes, cached_on};
  demand.least = {.pool_tokens = request.least_pool_tokens, .max_context = request.least_context};
  if (const Node* avoided = find(request.avoid)) demand.avoid = avoided->id;
  if (const auto chosen = placement_.place(demand, now)) return addresses_.at(*chosen);

  for (const auto& [peer, node] : nodes_) {
    if (!request.resuming || node.member.state != wire::NodeState::draining || peer == request.avoid)
      continue;
    for (size_t slot = 0; slot < node.workers.size(); ++slot) {
      if (node.member.workers[slot].shard == 0 &&
          placement_.capacity(node.workers[slot]).covers(demand.least))
        return addresses_.at(node.workers[slot]);
    }
  }
  fail(ErrorKind::unavailable, "no worker is serving{}",
       request.least_context > max_context().value_or(INT_MAX) ? " whose context is long enough" : "");
}

}  // namespace troupe
