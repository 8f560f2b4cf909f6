#pragma once

#include <map>

#include "actors/protocol/messages.h"
#include "runtime/policy/placement.h"

namespace troupe {

// The live nodes, and placement over their workers. The scheduler keeps one, and so does each front, for
// when the head is away.
class Roster {
 public:
  struct Node {
    wire::Member member;
    NodeId id = 0;
    std::vector<WorkerId> workers;
    std::vector<wire::WorkerReport> reports;  // each worker's last, without its changes
  };

  // Adds a member, or takes its new state.
  void update(const wire::Member& member);
  void remove(const std::string& peer);
  void report(const std::string& peer, wire::WorkerReport report);
  // For a front, which gets no reports. There, each placed request counts as load until this call.
  void clear_loads();

  // By peer.
  const std::map<std::string, Node>& nodes() const { return nodes_; }
  const Node* find(const std::string& peer) const;
  const std::string& peer_of(NodeId id) const { return peers_.at(id); }

  // The most that any worker, or any group, can take.
  std::optional<int> max_context() const;

  // Throws Error(unavailable) if no worker serves that the request fits in.
  wire::WorkerAddress place(const wire::Place& request, std::span<const NodeId> cached_on, Instant now);

 private:
  // A group takes requests while all its shards' nodes are ready.
  void reopen_groups();

  std::map<std::string, Node> nodes_;
  std::unordered_map<NodeId, std::string> peers_;
  std::unordered_map<WorkerId, wire::WorkerAddress> addresses_;
  NodeId last_id_ = 0;
  Placement placement_;
};

// Whether it has a worker that takes requests: one that works alone or leads a group.
bool leads(const wire::Member& member);
inline bool serves(const wire::Member& member) {
  return member.state == wire::NodeState::ready && leads(member);
}
// Whether some worker, or some whole group, would still serve if that node were gone.
bool any_serves_without(const std::map<std::string, wire::Member>& members, std::string_view node);

}  // namespace troupe
