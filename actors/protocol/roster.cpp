#include "actors/protocol/roster.h"

#include "runtime/common/error.h"

namespace troupe {

void Roster::update(const wire::Member& member) {
  const auto [entry, is_new] = nodes_.try_emplace(member.peer);
  Node& node = entry->second;
  if (is_new) {
    node = {member, ++last_id_};
    peers_[node.id] = member.peer;
    node.reports.resize(member.workers.size());
    for (const wire::WorkerCard& card : member.workers) {
      const WorkerId id = placement_.add_worker(node.id, {card.max_running, card.pool_tokens});
      addresses_[id] = {member.peer, static_cast<int>(node.workers.size())};
      node.workers.push_back(id);
    }
  }
  node.member.state = member.state;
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
  if (const Node* avoided = find(request.avoid)) demand.avoid = avoided->id;
  if (const auto chosen = placement_.place(demand, now)) return addresses_.at(*chosen);

  for (const auto& [peer, node] : nodes_) {
    const bool draining = node.member.state == wire::NodeState::draining && !node.workers.empty();
    if (request.resuming && draining && peer != request.avoid) return {peer, 0};
  }
  fail(ErrorKind::unavailable, "no worker is serving");
}

}  // namespace troupe
