#include "actors/head/scheduler.h"

#include "actors/head/cache_director.h"
#include "actors/protocol/process_names.h"

namespace troupe {
namespace {

using wire::NodeState;

// After a start, the time for nodes that are alive to join again.
constexpr Seconds kRejoinTime{3};

// Membership, placement and scaling. All that it knows comes from the nodes, which tell it again when it
// has restarted.
class Scheduler final : public Recipient<wire::ToScheduler> {
 public:
  Scheduler(Network& network, wire::Identity identity, std::optional<Autoscaling> autoscaling,
            std::optional<wire::Elected> elected)
      : Recipient(network),
        identity_(std::move(identity)),
        elected_(std::move(elected)),
        autoscaling_(std::move(autoscaling)) {
    if (autoscaling_) scaling_.emplace(autoscaling_->options);
    every(2s, [this] { caches_.replicate(); });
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
    if (!first_join_) first_join_ = now();
    tell_all(wire::Membership{{{member.name, member}}});
    if (elected_) network.send(from.peer, wire::ToAgent(*elected_));
    network.send(from.peer, wire::ToAgent(whole_membership()));
    network.answer(from, caches_.hottest());
    if (member.state == NodeState::draining) settle_drain(from.peer);
  }

  void on(const Sender& from, wire::SetState change) {
    const wire::Member* member = member_of(from.peer);
    if (!member) fail(ErrorKind::unavailable, "the node has not joined");
    if (member->state < change.state) set_state(from.peer, change.state);
    network.answer(from, Done{});
  }

  void on(const Sender& from, wire::WorkerReport report) { roster_.report(from.peer, std::move(report)); }

  void on(const Sender& from, const wire::CacheReport& report) { caches_.report(from.peer, report); }

  void on(const Sender& from, const wire::Place& request) {
    last_demand_ = now();
    if (!request.content.empty()) caches_.count_request(request.content);
    network.answer(from, roster_.place(request, caches_.holders(request.content), last_demand_));
  }

  void on(const Sender& from, wire::Locate question) { caches_.locate(from, std::move(question)); }

  void on(const Sender&, const wire::Forget& forget) {
    caches_.forget(forget.content);
    tell_all(forget);
  }

  void on(const Sender&, const wire::Succeed& change) { caches_.warm_successor(change); }

  void on(const Sender& from, const wire::Drain& order) {
    if (down_.erase(order.node)) {
      tell_all(wire::Membership{{{order.node}}});
      return network.answer(from, Done{});
    }
    const wire::Member* member = named(order.node);
    if (!member && now() - first_join_.value_or(now()) < kRejoinTime) {
      const Task again = [=, this] { on(from, order); };
      return after(100ms, [=, this] { serve(from, again); });
    }
    if (!member || is_device_process(order.node))
      throw Error(ErrorKind::not_found, fmt::format("there is no node '{}'", order.node), "node");
    if (member->peer == wire::kHead) refuse("'{}' is the head, which can't be drained", order.node);
    drain(member->peer, [this, from] { network.answer(from, Done{}); });
  }

  void on(const Sender& from, wire::ShutDown order) {
    shutting_down_ = true;
    settle_all(from, now() + std::clamp<Milliseconds>(Milliseconds(order.grace_ms), 0ms, kSlowAnswer));
  }

 private:
  void receive(const Sender& from, wire::ToScheduler& message) override { unpack(*this, from, message); }

  void peer_lost(const LostPeer& lost) override {
    const Roster::Node* node = roster_.find(lost.peer);
    if (!node || lost.peer == wire::kHead) return;
    wire::MemberChanged change{node->member.name};
    if (node->member.state < NodeState::draining && !shutting_down_) {
      spdlog::warn("node {} is down: {}", change.name, lost.cause);
      if (!is_device_process(change.name)) {
        change.member.emplace(node->member).state = NodeState::down;
        down_[change.name] = *change.member;
      }
    }
    caches_.remove_node(node->id);
    roster_.remove(lost.peer);
    tell_all(wire::Membership{{change}});
    end_drain(lost.peer);
    caches_.retry_locating();
  }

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
    const std::string name = member_of(peer)->name;
    wire::Membership news;
    for (const auto& [other, node] : roster_.nodes()) {
      // The processes of a node's devices leave with it.
      if (other != peer && (state < NodeState::draining || node_of(node.member.name) != name)) continue;
      wire::Member member = node.member;
      member.state = state;
      roster_.update(member);
      news.changes.push_back({member.name, member});
    }
    tell_all(news);
  }

  void tell_all(const wire::ToAgent& message) {
    for (const auto& [peer, node] : roster_.nodes()) network.send(peer, message);
  }

  wire::Membership whole_membership() const {
    wire::Membership whole{.whole = true};
    for (const auto& [peer, node] : roster_.nodes()) whole.changes.push_back({node.member.name, node.member});
    for (const auto& [name, member] : down_) whole.changes.push_back({name, member});
    return whole;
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
      if (!left.ok() || left.value() > 0) return after(50ms, [=, this] { settle_drain(peer); });
      spdlog::info("node {} is drained", member_of(peer)->name);
      set_state(peer, NodeState::drained);
      end_drain(peer);
      network.send(peer, wire::ToAgent(wire::Stop{}));
    });
  }

  void end_drain(const std::string& peer) {
    const auto waiting = drains_.extract(peer);
    if (!waiting) return;
    for (const Task& then : waiting.mapped()) then();
  }

  void settle_all(const Sender& asker, Instant deadline) {
    Questions questions;
    for (const auto& [peer, node] : roster_.nodes())
      questions.emplace_back(peer, wire::ToAgent(wire::Settle{}));
    ask_each(std::move(questions), kQuickAnswer, [=, this](const std::vector<wire::Answer>& answers) {
      for (const wire::Answer& answer : answers) {
        const int* left = std::get_if<int>(&answer);
        if (left && *left > 0 && now() < deadline)
          return after(50ms, [=, this] { settle_all(asker, deadline); });
      }
      network.answer(asker, Done{});
      tell_all(wire::Stop{});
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
    // With no worker, any recent request waits without end.
    if (load.workers == 0) return {.queue_delay = now() - last_demand_ < 1s ? Seconds::max() : 0s};
    load.queue_delay /= load.workers;
    load.pool_pressure /= load.workers;
    load.batch_use /= load.workers;
    return load;
  }

  void scale() {
    if (shutting_down_ || !drains_.empty()) return;
    const ClusterLoad load = cluster_load();
    const ScalingStep step = scaling_->decide(load, now());
    if (step == ScalingStep::shrink) return shrink(load.workers - autoscaling_->options.min_workers);
    if (step != ScalingStep::grow) return;
    spdlog::info("scaling up from {} workers", load.workers);
    offload<bool>(*launcher_, autoscaling_->start_node, [this](Result<bool> started) {
      if (!started.ok()) spdlog::error("can't start a standby node: {}", started.failure().message);
      if (!started.ok() || !started.value()) scaling_->start_failed();
    });
  }

  // A group of shards counts as one worker.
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
    drain(chosen->member.peer, [this, name] { release(name); });
  }

  void release(const std::string& name) {
    const auto stop = [this, name] {
      if (autoscaling_->stop_node) autoscaling_->stop_node(name);
      return Done{};
    };
    offload<Done>(*launcher_, stop, [name](const Result<Done>& stopped) {
      if (!stopped.ok()) spdlog::error("can't stop node {}: {}", name, stopped.failure().message);
    });
  }

  wire::Identity identity_;
  const std::optional<wire::Elected> elected_;
  Roster roster_;
  CacheDirector caches_{*this, roster_};
  std::map<std::string, wire::Member> down_;         // by name, until they join again
  std::map<std::string, std::vector<Task>> drains_;  // by peer: what follows each
  std::optional<Instant> first_join_;
  bool shutting_down_ = false;

  std::optional<Autoscaling> autoscaling_;
  std::optional<Scaling> scaling_;
  Instant last_demand_;
  const std::unique_ptr<Threads> launcher_ = start_threads(1);
};

}  // namespace

std::unique_ptr<Recipient<wire::ToScheduler>> start_scheduler(Network& network, wire::Identity identity,
                                                              std::optional<Autoscaling> autoscaling,
                                                              std::optional<wire::Elected> elected) {
  return std::make_unique<Scheduler>(network, std::move(identity), std::move(autoscaling),
                                     std::move(elected));
}

}  // namespace troupe
