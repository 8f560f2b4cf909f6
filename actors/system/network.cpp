#include "actors/system/network.h"

#include <spdlog/spdlog.h>

#include "actors/protocol/codec.h"

namespace troupe {
namespace {

constexpr Milliseconds kTick{250};
// Just after a connection has ended, CAF may hand out its dead handle again; only silence tells.
constexpr Milliseconds kWelcomeTime{2000};

// CAF can't close a connection, so the peer is told.
void say_goodbye(const Remote& remote, const std::string& cause) {
  remote.send(wire::encode(wire::Envelope{0, wire::Goodbye{cause}}));
}

}  // namespace

std::string spoken(const std::string& peer) {
  if (peer == wire::kHead) return "the head";
  if (peer == wire::kAnyFront) return "the cluster";
  return peer.substr(0, peer.rfind('#'));
}

Network::Network(Platform& platform, const std::string& name)
    : platform_(platform),
      self_(name == wire::kHead ? name : fmt::format("{}#{:016x}", name, platform.random())),
      last_id_(platform.random() / 2),
      timer_(platform.spawn(Threading::shared, nullptr)) {
  platform_.open(*this);
  timer_->post([this] { tick(); });
}

void Network::close() {
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  const std::string cause = "this process is stopping";
  fail_calls([](const Call&) { return true; }, cause);
  if (routes_.lost) routes_.lost({self(), true, cause});
  routes_ = {};
  links_.clear();
  peers_by_remote_.clear();
  timer_.reset();
  lock.unlock();
  platform_.stop();
}

uint64_t Network::unique_id() {
  const std::lock_guard lock(mutex_);
  return ++last_id_;
}

void Network::set_routes(Routes routes) {
  const std::lock_guard lock(mutex_);
  routes_ = std::move(routes);
}

void Network::set_addresses(const std::string& peer, std::vector<client::Address> addresses) {
  const std::lock_guard lock(mutex_);
  addresses_.erase(peer);
  if (!addresses.empty()) addresses_[peer] = std::move(addresses);
}

void Network::redirect(const std::string& peer, const client::Address& address) {
  const auto is_it = [&](const client::Address& other) {
    return other.host == address.host && other.port == address.port;
  };
  const std::lock_guard lock(mutex_);
  std::vector<client::Address>& known = addresses_[peer];
  std::erase_if(known, is_it);
  known.insert(known.begin(), address);
  const auto link = links_.find(peer);
  if (link == links_.end()) return;
  if (!link->second.remote) return dial(peer, 0, "");
  if (!is_it(link->second.address)) hang_up(peer, spoken(peer) + " has moved");
}

void Network::raise_epoch(int epoch) {
  const std::lock_guard lock(mutex_);
  epoch_ = std::max(epoch_, epoch);
}

int Network::epoch() const {
  const std::lock_guard lock(mutex_);
  return epoch_;
}

size_t Network::count_addresses(const std::string& peer) const {
  const std::lock_guard lock(mutex_);
  const auto known = addresses_.find(peer);
  return known == addresses_.end() ? 0 : known->second.size();
}

bool Network::connected(const std::string& peer) const {
  const std::lock_guard lock(mutex_);
  const auto link = links_.find(peer);
  return peer == self() ? routes_.deliver != nullptr : link != links_.end() && link->second.up;
}

void Network::ask(const std::string& peer, wire::Body question, Milliseconds timeout,
                  std::shared_ptr<Executor> executor, std::function<void(wire::Answer&)> done) {
  std::unique_lock lock(mutex_);
  const uint64_t call = ++last_id_;
  calls_[call] = {peer, closed_ ? Instant() : platform_.now() + timeout, std::move(executor),
                  std::move(done)};
  if (closed_) return complete(call, Failure{FailureKind::unavailable, "this process is stopping"});
  lock.unlock();
  try {
    transmit(peer, {call, std::move(question)});
  } catch (...) {
    lock.lock();
    complete(call, current_failure());
  }
}

void Network::answer(const Sender& asker, wire::Answer answer) {
  if (asker.call == 0 || !connected(asker.peer)) return;
  try {
    transmit(asker.peer, {asker.call, std::move(answer)});
  } catch (...) {
    transmit(asker.peer, {asker.call, wire::Answer(current_failure())});
  }
}

void Network::reject(const Sender& sender, const Failure& cause) {
  if (sender.call != 0) return answer(sender, cause);
  spdlog::error("rejected a message from {}: {}", spoken(sender.peer), cause.message);
  const std::lock_guard lock(mutex_);
  if (links_.contains(sender.peer)) hang_up(sender.peer, "a message was rejected: " + cause.message);
}

void Network::transmit(const std::string& peer, wire::Envelope envelope) {
  std::string bytes = peer == self() ? "" : wire::encode(envelope);
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  if (peer == self()) return arrive(peer, std::move(envelope));
  const auto [entry, is_new] = links_.try_emplace(peer);
  Link& link = entry->second;
  if (link.up) return link.remote->send(std::move(bytes));
  link.unsent.push_back(std::move(bytes));
  if (is_new) dial(peer, 0, "it is not connected");
}

// Tries the peer's addresses from that one on.
void Network::dial(const std::string& peer, size_t address, const std::string& last_cause) {
  const auto known = addresses_.find(peer);
  if (known == addresses_.end() || address >= known->second.size())
    return lose(peer, fmt::format("can't reach {}: {}", spoken(peer), last_cause));
  Link& link = links_.at(peer);
  link.address = known->second[address];
  link.dial = ++last_id_;
  platform_.connect(link.address, [=, this, dial_id = link.dial](Result<RemoteRef> remote) {
    const std::lock_guard lock(mutex_);
    dialed(peer, address, dial_id, std::move(remote));
  });
}

void Network::dialed(const std::string& peer, size_t address, uint64_t dial_id, Result<RemoteRef> remote) {
  const auto link = links_.find(peer);
  // It may have connected to us meanwhile, or have been redirected.
  if (link == links_.end() || link->second.remote || link->second.dial != dial_id) return;
  if (!remote.ok()) return dial(peer, address + 1, remote.failure().message);
  // A node that restarted has its old address under a new name.
  if (!peers_by_remote_.try_emplace(remote.value()->id(), peer).second)
    return dial(peer, address + 1, "it has restarted");
  link->second.remote = remote.value();
  remote.value()->send(wire::encode(wire::Envelope{0, wire::Hello{self(), peer, epoch_}}));
}

void Network::received(const RemoteRef& from, std::string bytes) {
  Result<wire::Envelope> decoded = attempt([&] { return wire::decode_envelope(bytes); });
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  const wire::Body* body = decoded.ok() ? &decoded.value().body : nullptr;
  if (const auto* hello = std::get_if<wire::Hello>(body)) return greet(from, *hello);
  // What a peer sent before it was lost is void.
  const auto known = peers_by_remote_.find(from->id());
  if (known == peers_by_remote_.end()) {
    // The peer has accepted a Hello whose link has ended here since. It must not believe in that link.
    if (std::get_if<wire::Welcome>(body)) say_goodbye(*from, "the link has ended");
    return;
  }
  const std::string peer = known->second;
  if (!body) return reject({peer}, decoded.failure());
  Link& link = links_.at(peer);
  if (std::holds_alternative<wire::Welcome>(*body)) return bring_up(link);
  if (const auto* goodbye = std::get_if<wire::Goodbye>(body)) {
    const std::string cause = fmt::format("{} hung up: {}", spoken(peer), goodbye->cause);
    // It may yet answer a Hello that crossed its Goodbye.
    return link.up ? lose(peer, cause) : hang_up(peer, cause);
  }
  if (link.up) arrive(peer, std::move(decoded.value()));
}

void Network::greet(const RemoteRef& from, const wire::Hello& hello) {
  if ((hello.to != self() && hello.to != wire::kAnyFront) || hello.from == self()) return;
  if (!routes_.deliver) return say_goodbye(*from, "it is still starting");
  if (self() == wire::kHead && epoch_ > 0 && hello.epoch > epoch_) {
    epoch_ = hello.epoch;
    superseded_ = true;
  }
  if (superseded_) return say_goodbye(*from, "it no longer leads");
  const auto known = peers_by_remote_.find(from->id());
  if (known != peers_by_remote_.end() && known->second != hello.from) {
    lose(std::string(known->second), "a node has restarted");
  }
  // It has lost us without our noticing.
  if (connected(hello.from)) lose(hello.from, fmt::format("{} has reconnected", spoken(hello.from)));

  Link& link = links_[hello.from];
  if (link.remote) peers_by_remote_.erase(link.remote->id());
  link.remote = from;
  peers_by_remote_[from->id()] = hello.from;
  from->send(wire::encode(wire::Envelope{0, wire::Welcome{}}));
  bring_up(link);
}

void Network::bring_up(Link& link) {
  link.up = true;
  for (std::string& bytes : std::exchange(link.unsent, {})) link.remote->send(std::move(bytes));
}

void Network::arrive(const std::string& peer, wire::Envelope envelope) {
  if (auto* reply = std::get_if<wire::Answer>(&envelope.body))
    return complete(envelope.call, std::move(*reply));
  const Sender from{peer, envelope.call};
  try {
    if (!routes_.deliver) fail(ErrorKind::unavailable, "the node is still starting");
    routes_.deliver(from, std::move(envelope.body));
  } catch (const Error& error) {
    reject(from, to_failure(error));
  }
}

void Network::disconnected(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto known = peers_by_remote_.find(id);
  if (known == peers_by_remote_.end()) return;
  const std::string peer = known->second;
  lose(peer, "lost the connection to " + spoken(peer));
}

void Network::hang_up(const std::string& peer, const std::string& cause) {
  if (const RemoteRef& remote = links_.at(peer).remote) say_goodbye(*remote, cause);
  lose(peer, cause);
}

void Network::lose(const std::string& peer, const std::string& cause) {
  const auto entry = links_.extract(peer);
  if (entry.mapped().remote) peers_by_remote_.erase(entry.mapped().remote->id());
  // Actors hear of the loss first, so that a failed call's continuation sees the new state.
  const Link& link = entry.mapped();
  if (routes_.lost) routes_.lost({peer, link.up, cause, !link.up && link.remote});
  fail_calls([&](const Call& call) { return call.peer == peer; }, cause);
}

void Network::complete(uint64_t call, wire::Answer answer) {
  auto entry = calls_.extract(call);
  if (!entry) return;
  entry.mapped().executor->post(
      [done = std::move(entry.mapped().done), answer = std::move(answer)]() mutable { done(answer); });
}

void Network::fail_calls(const std::function<bool(const Call&)>& which, const std::string& cause) {
  std::vector<uint64_t> failed;
  for (const auto& [id, call] : calls_) {
    if (which(call)) failed.push_back(id);
  }
  for (const uint64_t id : failed) complete(id, Failure{FailureKind::unavailable, cause});
}

void Network::tick() {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  timer_->post_after(kTick, [this] { tick(); });
  const Instant now = platform_.now();
  fail_calls([&](const Call& call) { return call.deadline < now; }, "a node did not answer in time");

  std::vector<std::string> silent;
  for (auto& [peer, link] : links_) {
    if (link.remote && !link.up && ++link.ticks_unanswered * kTick > kWelcomeTime) silent.push_back(peer);
  }
  for (const std::string& peer : silent) hang_up(peer, spoken(peer) + " does not answer");
}

}  // namespace troupe
