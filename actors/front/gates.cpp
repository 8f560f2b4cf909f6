#include "actors/front/gates.h"

namespace troupe {
namespace {

using client::SteeringAction;

constexpr size_t kMaxGates = 16384;
// A trainer that dies in a pause must not leave requests waiting for ever.
constexpr auto kLongestPause = 1h;

std::optional<wire::Flow> flow_after(SteeringAction action) {
  switch (action) {
    case SteeringAction::pause_and_abort:
    case SteeringAction::pause_and_wait:
      return wire::Flow::finishing;
    case SteeringAction::pause_and_keep:
      return wire::Flow::frozen;
    case SteeringAction::resume:
      return wire::Flow::open;
    default:
      return std::nullopt;
  }
}

bool only_reads(const client::Steering& order) {
  return order.action == SteeringAction::none && !order.forget_prefixes;
}

bool all_are(const std::vector<wire::Answer>& answers, const wire::Gate& gate) {
  return std::ranges::all_of(answers, [&](const wire::Answer& answer) {
    const auto* theirs = std::get_if<wire::Gate>(&answer);
    return theirs && *theirs == gate;
  });
}

}  // namespace

Gates::Gates(const Actor& front, Listener listener)
    : front_(front), listener_(std::move(listener)), fronts_{front.network.self()} {
  front.every(1s, [this] { tick(); });
}

wire::Gate Gates::of(const std::string& tenant) const {
  const auto found = copies_.find(tenant);
  return found == copies_.end() ? wire::Gate{tenant} : found->second.gate;
}

void Gates::merge(const wire::Gate& gate) {
  if (gate.turn == 0 && gate.cache_epoch == 0) return;
  Copy& copy = copies_.try_emplace(gate.tenant, Copy{{gate.tenant}}).first->second;
  copy.gate.cache_epoch = std::max(copy.gate.cache_epoch, gate.cache_epoch);
  if (std::tie(gate.turn, gate.flow) <= std::tie(copy.gate.turn, copy.gate.flow)) return;
  copy = {{gate.tenant, gate.turn, gate.flow, copy.gate.cache_epoch}, front_.now()};
  listener_(copy.gate);
}

// The others' copies are read first, since this front may have missed the last change.
void Gates::steer(const client::Steering& order, const Callback<client::Steered>& done) {
  if (copies_.size() >= kMaxGates && !copies_.contains(order.tenant))
    return done(Failure{FailureKind::overloaded, fmt::format("{} tenants have steered already", kMaxGates)});
  const std::vector<std::string> peers(fronts_.begin(), fronts_.end());
  const auto read = [=, this](const std::vector<wire::Answer>& answers) {
    std::vector<std::string> reached;
    for (size_t i = 0; i < peers.size(); ++i) {
      const auto* gate = std::get_if<wire::Gate>(&answers[i]);
      if (!gate) continue;
      merge(*gate);
      reached.push_back(peers[i]);
    }
    // Even a read goes on where the copies differ, since the front that made the change may have died.
    const wire::Gate newest = of(order.tenant);
    if (only_reads(order) && all_are(answers, newest))
      return done(client::Steered{newest.flow != wire::Flow::open});
    spread(order, reached, done);
  };
  front_.ask_each(to_each(peers, wire::ToFront(wire::AskGate{order.tenant})), kQuickAnswer, read);
}

void Gates::spread(const client::Steering& order, const std::vector<std::string>& peers,
                   const Callback<client::Steered>& done) {
  wire::Gate gate = of(order.tenant);
  if (const auto flow = flow_after(order.action))
    gate = {gate.tenant, gate.turn + 1, *flow, gate.cache_epoch};
  gate.cache_epoch += order.forget_prefixes ? 1 : 0;
  merge(gate);
  const auto sum_up = [=, this](const std::vector<wire::Answer>& answers) {
    client::Steered outcome{gate.flow != wire::Flow::open};
    std::set<std::string> missed = fronts_;
    for (size_t i = 0; i < peers.size(); ++i) {
      const auto* failure = std::get_if<Failure>(&answers[i]);
      if (failure && failure->kind == FailureKind::overloaded) return done(*failure);
      const int* aborted = std::get_if<int>(&answers[i]);
      if (!aborted) continue;
      outcome.aborted += *aborted;
      missed.erase(peers[i]);
    }
    behind_.merge(missed);
    done(outcome);
  };
  front_.ask_each(to_each(peers, wire::ToFront(wire::SetGates{{gate}, order})),
                  order.action == SteeringAction::pause_and_wait ? kSlowAnswer : kQuickAnswer, sum_up);
}

// A known front is brought up to date too, since a head that has restarted is the same peer.
void Gates::add_front(const std::string& peer) {
  fronts_.insert(peer);
  catch_up(peer);
}

void Gates::remove_front(const std::string& peer) {
  if (peer != front_.network.self()) fronts_.erase(peer);
}

void Gates::catch_up(const std::string& peer) {
  if (copies_.empty() || !fronts_.contains(peer)) return;
  wire::SetGates all;
  for (const auto& [tenant, copy] : copies_) all.gates.push_back(copy.gate);
  front_.ask<int>(peer, wire::ToFront(std::move(all)), kQuickAnswer, [this, peer](const Result<int>& taken) {
    if (!taken.ok()) behind_.insert(peer);
  });
}

void Gates::tick() {
  for (const std::string& peer : std::exchange(behind_, {})) catch_up(peer);
  for (auto& [tenant, copy] : copies_) {
    if (copy.gate.flow == wire::Flow::open || front_.now() - copy.changed < kLongestPause) continue;
    spdlog::warn("a tenant's pause has lasted an hour, and ends");
    copy.changed = front_.now();
    steer({.action = SteeringAction::resume, .tenant = tenant}, [](const auto&) {});
  }
}

}  // namespace troupe
