#include "actors/head/scheduler.h"

#include "actors/protocol/process_names.h"
#include "actors/protocol/roster.h"
#include "actors/system/actor.h"
#include "runtime/policy/popularity.h"

namespace troupe {
namespace {

using wire::NodeState;

constexpr size_t kHotAdapters = 16;
constexpr double kHotRequests = 100;  // within about a half-life
constexpr Seconds kPopularityHalfLife{30};

// Membership, placement and scaling. All that it knows comes from the nodes, which tell it again when it
// has restarted.
class Scheduler final : public Actor<Scheduler, wire::ToScheduler> {
 public:
  Scheduler(Network& network, wire::Identity identity, std::optional<Autoscaling> autoscaling)
      : Actor(network), identity_(std::move(identity)), autoscaling_(std::move(autoscaling)) {
    if (autoscaling_) scaling_.emplace(autoscaling_->options);
  }

  void start() {
    every(2s, [this] { replicate(); });
    if (scaling_) every(250ms, [this] { scale(); });
  }

  void on(const Sender& from, wire::Join join) {
    wire::Member& member = join.member;
    member.peer = from.peer;
    check_admissible(member, join.identity);
    if (!join.identity.weights.empty()) identity_.weights = join.identity.weights;
    down_.erase(member.name);
    roster_.update(member);
    spdlog::info("node {} joined with {} workers", member.name, member.workers.size());
    announce_members();
    network_.answer(from, wire::Contents{popularity_.hottest(kHotAdapters, 0, Clock::now())});
    if (member.state == NodeState::draining) settle_drain(from.peer);
  }

  void on(const Sender& from, wire::SetState change) {
    const wire::Member* member = member_of(from.peer);
    if (!member) fail(ErrorKind::unavailable, "the node has not joined");
    if (member->state < change.state) set_state(from.peer, change.state);
    network_.answer(from, Done{});
  }

  void on(const Sender& from, wire::WorkerReport report) { roster_.report(from.peer, std::move(report)); }

  void on(const Sender& from, const wire::CacheReport& report) {
    const Roster::Node* node = roster_.find(from.peer);
    if (!node) return;
    for (const auto& [content, held] : report.changes) caches_.set_held(node->id, content, held);
    retry_locating();
  }

  void on(const Sender& from, const wire::Place& request) {
    const auto now = Clock::now();
    last_demand_ = now;
    if (!request.content.empty()) popularity_.count(request.content, now);
    network_.answer(from, roster_.place(request, caches_.holders(request.content), now));
  }

  void on(const Sender& from, wire::Locate question) {
    std::erase_if(locating_, [&](const auto& earlier) {
      return earlier.first.peer == from.peer && earlier.second.content == question.content;
    });
    if (!locate(from, question)) locating_.emplace_back(from, std::move(question));
  }

  void on(const Sender&, const wire::Forget& forget) {
    popularity_.forget(forget.content);
    tell_all(forget);
  }

  void on(const Sender& from, const wire::Drain& order) {
    if (down_.erase(order.node)) {
      announce_members();
      return network_.answer(from, Done{});
    }
    const wire::Member* member = named(order.node);
    if (!member || is_device_process(order.node))
      throw Error(ErrorKind::not_found, fmt::format("there is no node '{}'", order.node), "node");
    if (member->peer == wire::kHead) refuse("'{}' is the head, which can't be drained", order.node);
    drain(member->peer, [this, from] { network_.answer(from, Done{}); });
  }

  void on(const Sender& from, wire::ShutDown order) {
    shutting_down_ = true;
    settle_all(from, Clock::now() + std::clamp<Milliseconds>(Milliseconds(order.grace_ms), 0ms, kSlowAnswer));
  }

  void peer_lost(const LostPeer& lost) override {
    const Roster::Node* node = roster_.find(lost.peer);
    if (!node || lost.peer == wire::kHead) return;
    if (node->member.state < NodeState::draining && !shutting_down_) {
      spdlog::warn("node {} is down: {}", node->member.name, lost.cause);
      if (!is_device_process(node->member.name))
        (down_[node->member.name] = node->member).state = NodeState::down;
    }
    caches_.remove_node(node->id);
    roster_.remove(lost.peer);
    announce_members();
    end_drain(lost.peer);
    retry_locating();
  }

 private:
  // Membership.

  const wire::Member* member_of(const std::string& peer) const {
    const Roster::Node* node = roster_.find(peer);
    return node ? &node->member : nullptr;
  }

  const wire::Member* named(const std::string& name) const {
    for (const auto& [peer, node] : roster_.nodes()) {
      if (node.member.name == name) return &node.member;
    }
    return nullptr;
  }

  void check_admissible(const wire::Member& member, const wire::Identity& its) const {
    const auto must_equal = [&](const std::string& theirs, const std::string& ours, const char* what) {
      if (theirs == ours) return;
      spdlog::error("refused node {}: its {} is {}, and the cluster's is {}", member.name, what, theirs,
                    ours);
      refuse("the head refused node '{}': its {} is {}, and the cluster's is {}", member.name, what, theirs,
             ours);
    };
    must_equal(its.version, identity_.version, "version of Troupe");
    must_equal(its.ucx_version, identity_.ucx_version, "version of UCX");
    must_equal(its.architecture, identity_.architecture, "base model");
    if (!its.weights.empty() && !identity_.weights.empty()) {
      must_equal(its.weights, identity_.weights, "base model's digest of weights");
    }
    if (shutting_down_) fail(ErrorKind::unavailable, "the cluster is shutting down");
    // It may be the node's own earlier process, whose end is not yet known.
    if (const wire::Member* other = named(member.name); other && other->peer != member.peer) {
      fail(ErrorKind::conflict, "another node is named '{}'", member.name);
    }
  }

  void set_state(const std::string& peer, NodeState state) {
    wire::Member member = *member_of(peer);
    member.state = state;
    roster_.update(member);
    // The processes of a node's devices leave with it.
    for (const auto& [other, node] : roster_.nodes()) {
      if (state < NodeState::draining || node_of(node.member.name) != member.name) continue;
      wire::Member device = node.member;
      device.state = state;
      roster_.update(device);
    }
    announce_members();
  }

  void tell_all(const wire::ToAgent& message) {
    for (const auto& [peer, node] : roster_.nodes()) network_.send(peer, message);
  }

  void announce_members() {
    wire::Membership membership;
    for (const auto& [peer, node] : roster_.nodes()) membership.members.push_back(node.member);
    for (const auto& [name, member] : down_) membership.members.push_back(member);
    tell_all(std::move(membership));
  }

  // Draining and shutting down.

  void drain(const std::string& peer, Task then) {
    const bool under_way = drains_.contains(peer);
    drains_[peer].push_back(std::move(then));
    if (under_way) return;
    set_state(peer, NodeState::draining);
    settle_drain(peer);
  }

  void settle_drain(const std::string& peer) {
    ask<int>(peer, wire::ToAgent(wire::Settle{.hand_over = true}), kQuickAnswer, [=, this](Result<int> left) {
      if (!member_of(peer)) return;
      if (!left.ok() || left.value() > 0) return inbox_->post_after(50ms, [=, this] { settle_drain(peer); });
      spdlog::info("node {} is drained", member_of(peer)->name);
      set_state(peer, NodeState::drained);
      end_drain(peer);
      network_.send(peer, wire::ToAgent(wire::Stop{}));
    });
  }

  void end_drain(const std::string& peer) {
    const auto waiting = drains_.extract(peer);
    if (!waiting) return;
    for (const Task& then : waiting.mapped()) then();
  }

  void settle_all(const Sender& asker, Instant deadline) {
    std::vector<std::pair<std::string, wire::Body>> questions;
    for (const auto& [peer, node] : roster_.nodes())
      questions.emplace_back(peer, wire::ToAgent(wire::Settle{}));
    ask_each<int>(std::move(questions), kQuickAnswer, [=, this](std::vector<Result<int>>& left) {
      const bool busy =
          std::ranges::any_of(left, [](Result<int>& each) { return each.ok() && each.value() > 0; });
      if (busy && Clock::now() < deadline) {
        return inbox_->post_after(50ms, [=, this] { settle_all(asker, deadline); });
      }
      network_.answer(asker, Done{});
      tell_all(wire::Stop{});
    });
  }

  // Where adapters are kept.

  bool locate(const Sender& asker, const wire::Locate& question) {
    FetchSource source{FetchSource::store};
    if (const Roster::Node* node = roster_.find(asker.peer)) {
      std::vector<NodeId> tried;
      for (const std::string& peer : question.tried) {
        if (const Roster::Node* other = roster_.find(peer)) tried.push_back(other->id);
      }
      source = caches_.choose_source(node->id, question.content, tried);
    }
    if (source.kind == FetchSource::wait) return false;
    network_.answer(asker, source.kind == FetchSource::peer ? roster_.peer_of(source.node) : "");
    return true;
  }

  void retry_locating() {
    std::erase_if(locating_, [this](const auto& waiting) { return locate(waiting.first, waiting.second); });
  }

  // A hot adapter is in two nodes' RAM, so that it outlives one. Of a cold one, all copies but the first
  // are the next to go.
  void replicate() {
    const std::vector<std::string> hot = popularity_.hottest(kHotAdapters, kHotRequests, Clock::now());
    std::vector<const Roster::Node*> serving;
    for (const auto& [peer, node] : roster_.nodes()) {
      if (serves(node.member)) serving.push_back(&node);
    }
    for (const std::string& content : hot) {
      const std::span holders = caches_.holders(content);
      if (holders.size() != 1 || serving.size() < 2) continue;
      size_t choice = std::hash<std::string>()(content) % serving.size();
      if (serving[choice]->id == holders[0]) choice = (choice + 1) % serving.size();
      network_.send(serving[choice]->member.peer, wire::ToCache(wire::Warm{{{content}}}));
    }

    spread_.merge(caches_.take_replicated());
    std::erase_if(spread_, [&](const std::string& content) {
      if (std::ranges::count(hot, content)) return false;
      const std::span holders = caches_.holders(content);
      for (size_t i = 1; i < holders.size(); ++i) {
        network_.send(roster_.peer_of(holders[i]), wire::ToCache(wire::Demote{content}));
      }
      return true;
    });
  }

  // Scaling.

  ClusterLoad cluster_load() const {
    ClusterLoad load;
    for (const auto& [peer, node] : roster_.nodes()) {
      for (size_t slot = 0; serves(node.member) && slot < node.reports.size(); ++slot) {
        if (node.member.workers[slot].shard > 0) continue;
        const wire::WorkerReport& report = node.reports[slot];
        ++load.workers;
        load.queue_delay += Seconds(report.longest_wait);
        load.pool_pressure += report.pool_pressure;
        load.batch_use += double(report.running + report.waiting) / node.member.workers[slot].max_running;
      }
    }
    if (load.workers == 0) return {.queue_delay = Clock::now() - last_demand_ < 1s ? Seconds::max() : 0s};
    load.queue_delay /= load.workers;
    load.pool_pressure /= load.workers;
    load.batch_use /= load.workers;
    return load;
  }

  void scale() {
    if (shutting_down_ || !drains_.empty()) return;
    const ClusterLoad load = cluster_load();
    const ScalingStep step = scaling_->decide(load, Clock::now());
    if (step == ScalingStep::shrink) return shrink(load.workers - autoscaling_->options.min_workers);
    if (step != ScalingStep::grow) return;
    spdlog::info("scaling up from {} workers", load.workers);
    offload<bool>(launcher_, autoscaling_->start_node, [this](Result<bool> started) {
      if (!started.ok()) spdlog::error("can't start a standby node: {}", started.failure().message);
      if (!started.ok() || !started.value()) scaling_->start_failed();
    });
  }

  // A group counts as one.
  int workers_of(const std::string& name) const {
    int workers = 0;
    for (const auto& [peer, node] : roster_.nodes()) {
      if (node_of(node.member.name) == name && serves(node.member))
        workers += std::ranges::count(node.member.workers, 0, &wire::WorkerCard::shard);
    }
    return workers;
  }

  // Stops the standby node that joined last.
  void shrink(int spare_workers) {
    const Roster::Node* chosen = nullptr;
    for (const auto& [peer, node] : roster_.nodes()) {
      if (!node.member.standby || peer == wire::kHead || node.member.state != NodeState::ready) continue;
      const int workers = workers_of(node.member.name);
      if (workers > 0 && workers <= spare_workers && (!chosen || node.id > chosen->id)) chosen = &node;
    }
    if (!chosen) return;
    const std::string name = chosen->member.name;
    spdlog::info("scaling down: draining node {}", name);
    drain(chosen->member.peer, [this, name] {
      const auto release = [stop = autoscaling_->stop_node, name] {
        if (stop) stop(name);
        return Done{};
      };
      offload<Done>(launcher_, release, [name](const Result<Done>& stopped) {
        if (!stopped.ok()) spdlog::error("can't stop node {}: {}", name, stopped.failure().message);
      });
    });
  }

  wire::Identity identity_;
  Roster roster_;
  std::map<std::string, wire::Member> down_;         // by name, until they join again
  std::map<std::string, std::vector<Task>> drains_;  // by peer: what follows each
  bool shutting_down_ = false;

  CacheMap caches_;
  Popularity popularity_{kPopularityHalfLife};
  std::vector<std::pair<Sender, wire::Locate>> locating_;
  std::set<std::string> spread_;  // adapters with several copies that have not been demoted

  std::optional<Autoscaling> autoscaling_;
  std::optional<Scaling> scaling_;
  Instant last_demand_;
  ThreadPool launcher_{1};
};

}  // namespace

ActorRef<wire::ToScheduler> spawn_scheduler(Network& network, wire::Identity identity,
                                            std::optional<Autoscaling> autoscaling) {
  return Scheduler::spawn(network, std::move(identity), std::move(autoscaling));
}

}  // namespace troupe
