#include "actors/node/agent.h"

#include "actors/node/device_members.h"
#include "actors/protocol/process_names.h"
#include "actors/protocol/roster.h"
#include "actors/system/actor.h"

namespace troupe {
namespace {

constexpr Milliseconds kJoinRetry = 200ms;
constexpr Milliseconds kWarmUpTime = 30s;
constexpr Milliseconds kLastWordsTime = 150ms;  // for answers to leave before the process ends
constexpr Milliseconds kDeviceStatusTime = 2s;  // less than a front waits for a node's
// A name that stays taken for longer belongs to another node, not to this one's earlier process.
constexpr Seconds kNameTakenTime{15};

class Agent final : public Actor<Agent, wire::ToAgent> {
 public:
  Agent(Network& network, AgentSettings settings)
      : Actor(network),
        settings_(std::move(settings)),
        devices_(settings_.member.name, settings_.devices_elsewhere) {}

  void on(const Sender& from, wire::Begin) {
    on(from, wire::Membership{{settings_.member}});
    join();
  }

  void peer_lost(const LostPeer& lost) override {
    if (lost.peer != wire::kHead || !std::exchange(joined_, false)) return;
    if (!stopping_) spdlog::warn("{}; serving on without it", lost.cause);
    settings_.on_ready(false);
    join();
  }

  void on(const Sender&, const wire::Membership& membership) {
    devices_.set_members(membership.members);
    // A node's processes stop together.
    std::vector<wire::Member> others = membership.members;
    std::erase_if(
        others, [this](const auto& other) { return node_of(other.name) == node_of(settings_.member.name); });
    others_serve_ = any_serves_without(others, network_.self());
    // The head makes no connections: a node without one to it is not a member.
    std::map<std::string, std::vector<client::Address>> addresses;
    for (const wire::Member& member : membership.members) {
      if (member.peer == network_.self()) continue;

      if (network_.self() != wire::kHead && member.state != wire::NodeState::down)
        addresses[member.peer] = {member.address};
    }
    addresses[wire::kHead] = {settings_.head};
    network_.set_addresses(std::move(addresses));
    if (settings_.member.front) network_.send(network_.self(), wire::ToFront(membership));
    tell_cache_and_workers(membership);
  }

  void on(const Sender&, const wire::Forget& forget) { tell_cache_and_workers(forget); }

  void on(const Sender& from, wire::StatusQuery query) {
    const wire::Member& member = settings_.member;
    const auto status = std::make_shared<client::NodeStatus>(
        client::NodeStatus{member.name, member.address.host, member.address.port, member.pid, member.state,
                           network_.self() == wire::kHead, member.front});
    // A part that this node lacks fails at once.
    ask<int>(
        network_.self(), wire::ToFront(wire::CountRequests{}), kQuickAnswer, [=, this](Result<int> open) {
          if (open.ok()) status->open_requests = open.value();
          ask<client::CacheStatus>(
              network_.self(), wire::ToCache(query), kQuickAnswer,
              [=, this](Result<client::CacheStatus> cache) {
                if (cache.ok()) status->cache = std::move(cache.value());
                ask_each<client::WorkerStatus>(to_each_worker(query), kQuickAnswer, [=, this](auto& workers) {
                  for (Result<client::WorkerStatus>& worker : workers) {
                    status->workers.push_back(worker.ok() ? std::move(worker.value())
                                                          : client::WorkerStatus{.progressing = false});
                    status->cache.bytes_fetched += status->workers.back().bytes_from_leader;
                  }
                  answer_with_devices(from, query, std::move(*status));
                });
              });
        });
  }

  void on(const Sender& from, wire::Settle settle) {
    stopping_ = true;
    if (settle.hand_over) settings_.member.state = wire::NodeState::draining;
    // With nobody to take them, the requests finish here.
    auto questions = to_each_worker(wire::Settle{settle.hand_over && others_serve_});
    if (settings_.member.front) questions.emplace_back(network_.self(), wire::ToFront(settle));
    std::ranges::move(devices_.to_each(settle), std::back_inserter(questions));
    ask_each<int>(std::move(questions), kQuickAnswer, [=, this](std::vector<Result<int>>& counts) {
      int left = 0;
      for (Result<int>& count : counts) left += count.ok() ? count.value() : 1;
      network_.answer(from, left);
    });
  }

  void on(const Sender& from, wire::Leave) {
    // Whoever ends the process decides whether it comes back.
    settings_.on_stop = nullptr;
    settings_.member.state = wire::NodeState::draining;
    if (!joined_) return network_.answer(from, Done{});
    ask<Done>(wire::kHead, wire::ToScheduler(wire::SetState{wire::NodeState::draining}), 1s,
              answering<Done>(from));
  }

  void on(const Sender&, wire::Stop) {
    stopping_ = true;
    if (settings_.member.state == wire::NodeState::draining)
      settings_.member.state = wire::NodeState::drained;
    if (settings_.on_stop) inbox_->post_after(kLastWordsTime, std::exchange(settings_.on_stop, nullptr));
  }

 private:
  bool has_workers() const { return !settings_.member.workers.empty(); }

  std::vector<std::pair<std::string, wire::Body>> to_each_worker(const wire::WorkerMessage& message) const {
    std::vector<std::pair<std::string, wire::Body>> messages;
    messages.reserve(settings_.member.workers.size());
    for (int slot = 0; slot < std::ssize(settings_.member.workers); ++slot) {
      messages.emplace_back(network_.self(), wire::ToWorker{slot, message});
    }
    return messages;
  }

  void answer_with_devices(const Sender& asker, wire::StatusQuery query, client::NodeStatus status) {
    ask_each<client::NodeStatus>(devices_.to_each(query), kDeviceStatusTime,
                                 [this, asker, status = std::move(status)](auto& answers) mutable {
                                   devices_.add_status(answers, status);
                                   network_.answer(asker, std::move(status));
                                 });
  }

  template <class Message>
  void tell_cache_and_workers(const Message& message) {
    if (has_workers()) network_.send(network_.self(), wire::ToCache(message));
    for (auto& [peer, body] : to_each_worker(message)) network_.send(peer, std::move(body));
  }

  void join() {
    ask<wire::Contents>(wire::kHead, wire::ToScheduler(wire::Join{settings_.member, settings_.identity}),
                        kQuickAnswer, [this](Result<wire::Contents> hottest) {
                          hottest.ok() ? admitted(hottest.value()) : not_admitted(hottest.failure());
                        });
  }

  void not_admitted(const Failure& failure) {
    if (failure.message != last_obstacle_) {
      last_obstacle_ = failure.message;
      obstructed_since_ = Clock::now();
      if (!stopping_) spdlog::info("waiting to join: {}", failure.message);
    }
    const bool name_taken =
        failure.kind == FailureKind::conflict && Clock::now() - obstructed_since_ > kNameTakenTime;
    if (failure.kind == FailureKind::invalid || name_taken) return settings_.on_refused(failure);
    inbox_->post_after(kJoinRetry, [this] { join(); });
  }

  void admitted(const wire::Contents& hottest) {
    joined_ = true;
    last_obstacle_.clear();
    tell_cache_and_workers(wire::Joined{});
    if (settings_.member.front) network_.send(network_.self(), wire::ToFront(wire::Joined{}));
    if (settings_.member.state != wire::NodeState::starting) return declare_ready();
    if (!leads(settings_.member)) return await_groups();
    // What fails to arrive in time is fetched on demand.
    ask<Done>(network_.self(), wire::ToCache(wire::Warm{hottest}), kWarmUpTime,
              [this](const auto&) { await_groups(); });
  }

  void await_groups() {
    ask_each<client::WorkerStatus>(
        to_each_worker(wire::StatusQuery{false}), kQuickAnswer, [this](auto& workers) {
          if (!joined_) return;
          const bool formed = std::ranges::all_of(workers, [](Result<client::WorkerStatus>& worker) {
            return worker.ok() && (worker.value().shards == 1 || worker.value().progressing);
          });
          if (formed && devices_.all_ready()) return declare_ready();
          inbox_->post_after(50ms, [this] { await_groups(); });
        });
  }

  void declare_ready() {
    wire::NodeState& state = settings_.member.state;
    state = std::max(state, wire::NodeState::ready);
    ask<Done>(wire::kHead, wire::ToScheduler(wire::SetState{state}), kSlowAnswer,
              [this](const Result<Done>& heard) {
                if (heard.ok() && joined_) settings_.on_ready(true);
              });
  }

  AgentSettings settings_;
  DeviceMembers devices_;
  bool joined_ = false;
  bool others_serve_ = false;
  bool stopping_ = false;
  std::string last_obstacle_;
  Instant obstructed_since_;
};

}  // namespace

ActorRef<wire::ToAgent> spawn_agent(Network& network, AgentSettings settings) {
  return Agent::spawn(network, std::move(settings));
}

}  // namespace troupe
