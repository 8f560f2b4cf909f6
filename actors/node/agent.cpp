#include "actors/node/agent.h"

#include "actors/head/roster.h"
#include "actors/protocol/process_names.h"

namespace troupe {
namespace {

constexpr Milliseconds kJoinRetry = 200ms;
constexpr Milliseconds kWarmUpTime = 30s;
constexpr Milliseconds kLastWordsTime = 150ms;    // for answers to leave before the process ends
constexpr Milliseconds kPartStatusTime = 2500ms;  // less than a front waits for a node's
// A name that stays taken for longer belongs to another node, not to this one's earlier process.
constexpr Seconds kNameTakenTime{15};

// Adds what the process of one of a node's devices says of itself.
void add_device(const client::NodeStatus& process, client::NodeStatus& node) {
  const client::CacheStatus& part = process.cache;
  client::CacheStatus& sum = node.cache;
  node.workers.push_back(process.workers[0]);
  sum.bytes_fetched += part.bytes_fetched;
  if (process.workers[0].shard > 0) return;  // only a leader caches adapters
  sum.budget_bytes += part.budget_bytes;
  sum.used_bytes += part.used_bytes;
  sum.adapters_cached += part.adapters_cached;
  sum.adapters.insert(sum.adapters.end(), part.adapters.begin(), part.adapters.end());
  sum.hits += part.hits;
  sum.peer_fetches += part.peer_fetches;
  sum.store_fetches += part.store_fetches;
  sum.failed_fetches += part.failed_fetches;
  sum.direct_fetches += part.direct_fetches;
  if (!part.transport.empty()) sum.transport = part.transport;
}

class Agent final : public Recipient<wire::ToAgent> {
 public:
  Agent(Network& network, AgentSettings settings) : Recipient(network), settings_(std::move(settings)) {
    network.set_addresses(wire::kHead, settings_.heads);
  }

  void on(const Sender& from, wire::Begin) {
    on(from, wire::Membership{{{settings_.member.name, settings_.member}}});
    join();
  }

  void on(const Sender&, wire::Membership news) {
    if (std::exchange(news.whole, false)) {
      // Departures come first, since a head that comes back under a new name is the same peer.
      std::map<std::string, wire::Member> gone = members_;
      for (const wire::MemberChanged& change : news.changes) gone.erase(change.name);
      for (const auto& [name, member] : gone) news.changes.insert(news.changes.begin(), {name});
    }
    for (const auto& [name, member] : news.changes) {
      if (const auto old = members_.extract(name)) set_address(old.mapped().peer, {});
      if (member) members_[name] = *member;
      if (member && member->state != wire::NodeState::down) set_address(member->peer, {member->address});
    }
    if (settings_.member.front) network.send(network.self(), wire::ToFront(news));
    tell_cache_and_workers(news);
  }

  // The leader's own node passes it on to all that it knows.
  void on(const Sender& from, const wire::Elected& news) {
    const bool is_own = from.peer == network.self();
    if (!is_own && news.epoch <= network.epoch()) return;
    network.raise_epoch(news.epoch);
    network.redirect(wire::kHead, news.address);
    for (const auto& [name, member] : members_) {
      if (is_own && member.peer != network.self() && member.state != wire::NodeState::down)
        network.send(member.peer, wire::ToAgent(news));
    }
  }

  void on(const Sender&, const wire::Forget& forget) { tell_cache_and_workers(forget); }

  // A part that this node lacks fails at once.
  void on(const Sender& from, wire::StatusQuery query) {
    Questions questions = to_each_worker(query);
    questions.emplace_back(network.self(), wire::ToCache(query));
    questions.emplace_back(network.self(), wire::ToFront(wire::CountRequests{}));
    for (const wire::Member* device : devices()) questions.emplace_back(device->peer, wire::ToAgent(query));
    ask_each(std::move(questions), kPartStatusTime, [this, from](std::vector<wire::Answer>& answers) {
      network.answer(from, status_from(answers));
    });
  }

  void on(const Sender& from, wire::Settle settle) {
    stopping_ = true;
    if (settle.hand_over) settings_.member.state = wire::NodeState::draining;
    // With nobody to take them, the requests finish here. A node's processes stop together.
    const bool hand_over = settle.hand_over && any_serves_without(members_, node_of(settings_.member.name));
    Questions questions = to_each_worker(wire::Settle{hand_over});
    if (settings_.member.front) questions.emplace_back(network.self(), wire::ToFront(settle));
    for (const wire::Member* device : devices()) questions.emplace_back(device->peer, wire::ToAgent(settle));
    ask_each(std::move(questions), kQuickAnswer, [this, from](const std::vector<wire::Answer>& counts) {
      int left = 0;
      for (const wire::Answer& count : counts)
        left += std::holds_alternative<int>(count) ? std::get<int>(count) : 1;
      network.answer(from, left);
    });
  }

  void on(const Sender& from, wire::Leave) {
    // Whoever ends the process decides whether it comes back.
    settings_.on_stop = nullptr;
    settings_.member.state = wire::NodeState::draining;
    if (!joined_) return network.answer(from, Done{});
    ask<Done>(wire::kHead, wire::ToScheduler(wire::SetState{wire::NodeState::draining}), 1s,
              answering<Done>(from));
  }

  void on(const Sender&, wire::Stop) {
    stopping_ = true;
    if (settings_.member.state == wire::NodeState::draining)
      settings_.member.state = wire::NodeState::drained;
    if (settings_.on_stop) after(kLastWordsTime, std::exchange(settings_.on_stop, nullptr));
  }

 private:
  void receive(const Sender& from, wire::ToAgent& message) override { unpack(*this, from, message); }

  void peer_lost(const LostPeer& lost) override {
    if (lost.peer != wire::kHead || !std::exchange(joined_, false)) return;
    if (!stopping_) spdlog::warn("{}; serving on without it", lost.cause);
    settings_.on_ready(false);
    join();
  }

  // The head makes no connections: a node without one to it is not a member.
  void set_address(const std::string& peer, std::vector<client::Address> address) {
    if (network.self() != wire::kHead && peer != wire::kHead) network.set_addresses(peer, std::move(address));
  }

  // The processes of this node's devices that have joined.
  std::vector<const wire::Member*> devices() const {
    std::vector<const wire::Member*> joined;
    for (int slot = 0; slot < std::ssize(settings_.devices_elsewhere); ++slot) {
      const auto found = members_.find(device_process_name(settings_.member.name, slot));
      if (found != members_.end()) joined.push_back(&found->second);
    }
    return joined;
  }

  Questions to_each_worker(const wire::WorkerMessage& message) const {
    Questions messages;
    for (int slot = 0; slot < std::ssize(settings_.member.workers); ++slot)
      messages.emplace_back(network.self(), wire::ToWorker{slot, message});
    return messages;
  }

  // The workers' answers come first. A device that has not answered shows as not progressing.
  client::NodeStatus status_from(std::vector<wire::Answer>& answers) const {
    const wire::Member& member = settings_.member;
    client::NodeStatus status{member.name,  member.address.host, member.address.port, member.pid,
                              member.state, settings_.leads(),   member.front};
    std::map<std::string, const client::NodeStatus*> processes;
    for (wire::Answer& answer : answers) {
      if (const int* open = std::get_if<int>(&answer)) status.open_requests = *open;
      if (auto* cache = std::get_if<client::CacheStatus>(&answer)) status.cache = std::move(*cache);
      if (auto* process = std::get_if<client::NodeStatus>(&answer); process && process->workers.size() == 1)
        processes[process->name] = process;
    }
    for (size_t slot = 0; slot < member.workers.size(); ++slot) {
      auto* worker = std::get_if<client::WorkerStatus>(&answers[slot]);
      status.workers.push_back(worker ? std::move(*worker) : client::WorkerStatus{.progressing = false});
      status.cache.bytes_fetched += status.workers.back().bytes_from_leader;
    }
    for (int slot = 0; slot < std::ssize(settings_.devices_elsewhere); ++slot) {
      if (const client::NodeStatus* process = processes[device_process_name(member.name, slot)]) {
        add_device(*process, status);
      } else {
        status.workers.push_back({.device = settings_.devices_elsewhere[slot], .progressing = false});
      }
    }
    return status;
  }

  template <class Message>
  void tell_cache_and_workers(const Message& message) {
    if (!settings_.member.workers.empty()) network.send(network.self(), wire::ToCache(message));
    for (auto& [peer, body] : to_each_worker(message)) network.send(peer, std::move(body));
  }

  void join() {
    ask<wire::Contents>(wire::kHead, wire::ToScheduler(wire::Join{settings_.member, settings_.identity}),
                        kQuickAnswer, [this](Result<wire::Contents> hottest) {
                          if (!hottest.ok()) return not_admitted(hottest.failure());
                          admitted(hottest.value());
                        });
  }

  void not_admitted(const Failure& failure) {
    if (failure.message != last_obstacle_) {
      last_obstacle_ = failure.message;
      obstructed_since_ = now();
      if (!stopping_) spdlog::info("waiting to join: {}", failure.message);
    }
    const bool name_taken =
        failure.kind == FailureKind::conflict && now() - obstructed_since_ > kNameTakenTime;
    if (failure.kind == FailureKind::invalid || name_taken) return settings_.on_ready(failure);
    after(kJoinRetry, [this] { join(); });
  }

  void admitted(const wire::Contents& hottest) {
    joined_ = true;
    last_obstacle_.clear();
    tell_cache_and_workers(wire::Joined{});
    if (settings_.member.front) network.send(network.self(), wire::ToFront(wire::Joined{}));
    if (settings_.member.state != wire::NodeState::starting) return declare_ready();
    if (!leads(settings_.member)) return await_groups();
    // What fails to arrive in time is fetched on demand.
    ask<Done>(network.self(), wire::ToCache(wire::Warm{hottest}), kWarmUpTime,
              [this](const auto&) { await_groups(); });
  }

  void await_groups() {
    ask_each(to_each_worker(wire::StatusQuery{false}), kQuickAnswer,
             [this](const std::vector<wire::Answer>& answers) {
               if (!joined_) return;
               if (all_formed(answers)) return declare_ready();
               after(50ms, [this] { await_groups(); });
             });
  }

  bool all_formed(const std::vector<wire::Answer>& workers) const {
    for (const wire::Answer& answer : workers) {
      const auto* worker = std::get_if<client::WorkerStatus>(&answer);
      if (!worker || (worker->shards > 1 && !worker->progressing)) return false;
    }
    return std::ranges::count(devices(), wire::NodeState::ready, &wire::Member::state) ==
           std::ssize(settings_.devices_elsewhere);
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
  std::map<std::string, wire::Member> members_;  // by name
  bool joined_ = false;
  bool stopping_ = false;
  std::string last_obstacle_;
  Instant obstructed_since_;
};

}  // namespace

std::unique_ptr<Recipient<wire::ToAgent>> start_agent(Network& network, AgentSettings settings) {
  return std::make_unique<Agent>(network, std::move(settings));
}

}  // namespace troupe
