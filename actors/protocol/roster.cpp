#include "actors/protocol/roster.h"

#include <algorithm>

#include "runtime/common/error.h"

namespace troupe {
namespace {

using ShardCounts = std::map<std::string, int>;  // by group

void count_ready_shards(const wire::Member& member, ShardCounts& counts) {
  for (const wire::WorkerCard& card : member.workers)
    counts[card.group] += member.state == wire::NodeState::ready;
}

bool takes_requests(const wire::Member& member, const wire::WorkerCard& card, ShardCounts& ready) {
  return member.state == wire::NodeState::ready && card.shard == 0 &&
         (card.shards == 1 || ready[card.group] == card.shards);
}

bool has_shards(const wire::Member& member) {
  return std::ranges::any_of(member.workers, [](const wire::WorkerCard& card) { return card.shards > 1; });
}

}  // namespace

bool leads(const wire::Member& member) {
  return std::ranges::count(member.workers, 0, &wire::WorkerCard::shard) > 0;
}

bool any_serves_without(const std::vector<wire::Member>& members, const std::string& peer) {
  ShardCounts ready;
  for (const wire::Member& member : members) {
    if (member.peer != peer) count_ready_shards(member, ready);
  }
  return std::ranges::any_of(members, [&](const wire::Member& member) {
    return member.peer != peer && std::ranges::any_of(member.workers, [&](const auto& card) {
             return takes_requests(member, card, ready);
           });
  });
}

void Roster::reopen_groups() {
  ShardCounts ready;
  for (const auto& [peer, node] : nodes_) count_ready_shards(node.member, ready);
  for (const auto& [peer, node] : nodes_) {
    for (size_t slot = 0; slot < node.workers.size(); ++slot) {
      placement_.set_open(node.workers[slot], takes_requests(node.member, node.member.workers[slot], ready));
    }
  }
}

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
  if (const Node* avoided = find(request.avoid)) demand.avoid = avoided->id;
  if (const auto chosen = placement_.place(demand, now)) return addresses_.at(*chosen);

  for (const auto& [peer, node] : nodes_) {
    if (!request.resuming || node.member.state != wire::NodeState::draining || peer == request.avoid)
      continue;
    const auto& cards = node.member.workers;
    const auto leader = std::ranges::find(cards, 0, &wire::WorkerCard::shard);
    if (leader != cards.end()) return {peer, static_cast<int>(leader - cards.begin())};
  }
  fail(ErrorKind::unavailable, "no worker is serving");
}

}  // namespace troupe
