#include "actors/system/network.h"

#include <spdlog/spdlog.h>

#include <random>

#include "actors/protocol/codec.h"

namespace troupe {
namespace {

constexpr Milliseconds kHeartbeat{250};
// Just after a connection has ended, CAF may hand out its dead handle again; only silence tells.
constexpr Milliseconds kWelcomeTime{2000};

// A peer's name for people.
std::string spoken(const std::string& peer) {
  if (peer == wire::kHead) return "the head";
  if (peer == wire::kAnyFront) return "the cluster";
  return peer.substr(0, peer.rfind('#'));
}

}  // namespace

uint64_t random_id() {
  thread_local std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

std::string unique_peer_name(const std::string& stem) { return fmt::format("{}#{:x}", stem, random_id()); }

Network::Network(NetworkOptions options) : options_(std::move(options)) {
  GatewayListener& listener = *this;
  system_ =
      std::make_unique<ActorSystem>(options_.credentials, options_.peer_timeout, options_.threads, listener);
  pacemaker_ = std::thread([this] {
    std::unique_lock lock(mutex_);
    while (!closing_.wait_for(lock, kHeartbeat, [&] { return closed_; })) beat();
  });
}

Network::~Network() { close(); }

void Network::close() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    const std::string cause = "this process is stopping";
    fail_calls([](const Call&) { return true; }, cause);
    if (routes_.lost) routes_.lost({self(), true, cause});
    routes_ = {};
    links_.clear();
    peers_by_remote_.clear();
  }
  closing_.notify_all();
  pacemaker_.join();
  dialers_.stop();
  system_->await_actors();
  system_.reset();
}

void Network::set_routes(Routes routes) {
  const std::lock_guard lock(mutex_);
  routes_ = std::move(routes);
}

void Network::set_addresses(std::map<std::string, std::vector<client::Address>> addresses) {
  const std::lock_guard lock(mutex_);
  addresses_ = std::move(addresses);
}

bool Network::connected(const std::string& peer) const {
  const std::lock_guard lock(mutex_);
  const auto link = links_.find(peer);
  return peer == self() ? !closed_ : link != links_.end() && link->second.up;
}

void Network::send(const std::string& peer, wire::Body body) { transmit(peer, {0, std::move(body)}); }

void Network::ask(const std::string& peer, wire::Body question, Milliseconds timeout,
                  std::shared_ptr<Mailbox> mailbox, std::function<void(wire::Answer&)> done) {
  std::unique_lock lock(mutex_);
  const uint64_t call = ++last_call_;
  calls_[call] = {peer, Clock::now() + timeout, std::move(mailbox), std::move(done)};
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

void Network::transmit(const std::string& peer, wire::Envelope envelope) {
  if (peer == self()) {
    const std::lock_guard lock(mutex_);
    return arrive(peer, std::move(envelope));
  }
  std::string bytes = wire::encode(envelope);
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  const auto [entry, is_new] = links_.try_emplace(peer);
  Link& link = entry->second;
  if (link.up) return link.remote->send(std::move(bytes));
  link.unsent.push_back(std::move(bytes));
  if (!is_new) return;
  const auto known = addresses_.find(peer);
  if (known == addresses_.end()) return lose(peer, spoken(peer) + " is not connected");
  dialers_.post([this, peer, addresses = known->second] { dial(peer, addresses); });
}

void Network::dial(const std::string& peer, const std::vector<client::Address>& addresses) {
  RemoteRef remote;
  std::string cause = "it has no address";
  for (auto address = addresses.begin(); address != addresses.end() && !remote; ++address) {
    try {
      remote = system_->connect(*address);
    } catch (...) {
      cause = current_failure().message;
    }
  }
  const std::lock_guard lock(mutex_);
  const auto link = links_.find(peer);
  if (link == links_.end() || link->second.remote) return;  // it has connected to us meanwhile
  // A node that restarted has its old address under a new name.
  if (remote && peers_by_remote_.contains(remote->id())) {
    remote = nullptr;
    cause = "it has restarted";
  }
  if (!remote) return lose(peer, fmt::format("can't reach {}: {}", spoken(peer), cause));
  link->second.remote = remote;
  peers_by_remote_[remote->id()] = peer;
  remote->send(wire::encode(wire::Envelope{0, wire::Hello{self(), peer}}));
}

void Network::received(const RemoteRef& from, std::string bytes) {
  Result<wire::Envelope> decoded = attempt([&] { return wire::decode_envelope(bytes); });
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  if (const auto* hello = decoded.ok() ? std::get_if<wire::Hello>(&decoded.value().body) : nullptr) {
    return greet(from, *hello);
  }
  const auto known = peers_by_remote_.find(from->id());
  const std::string peer = known == peers_by_remote_.end() ? "" : known->second;
  if (!decoded.ok()) {
    return spdlog::error("dropped a malformed message from {}: {}",
                         peer.empty() ? "a stranger" : spoken(peer), decoded.failure().message);
  }
  if (peer.empty()) return;
  Link& link = links_.at(peer);
  link.silent_beats = 0;
  if (std::holds_alternative<wire::Welcome>(decoded.value().body)) return bring_up(link);
  if (link.up) arrive(peer, std::move(decoded.value()));
}

void Network::greet(const RemoteRef& from, const wire::Hello& hello) {
  if ((hello.to != self() && hello.to != wire::kAnyFront) || hello.from == self()) return;
  const auto known = peers_by_remote_.find(from->id());
  if (known != peers_by_remote_.end() && known->second != hello.from) {
    lose(std::string(known->second), "a node has restarted");
  }
  // It has lost us without our noticing.
  if (connected(hello.from)) lose(hello.from, fmt::format("{} has reconnected", spoken(hello.from)));

  Link& link = links_[hello.from];
  if (link.remote) peers_by_remote_.erase(link.remote->id());
  link.remote = from;
  link.silent_beats = 0;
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
  if (std::holds_alternative<wire::Ping>(envelope.body)) return answer(from, Done{});
  try {
    if (!routes_.deliver) fail(ErrorKind::unavailable, "the node is not serving");
    routes_.deliver(from, std::move(envelope.body));
  } catch (...) {
    answer(from, current_failure());
  }
}

void Network::disconnected(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto known = peers_by_remote_.find(id);
  if (known == peers_by_remote_.end()) return;
  const std::string peer = known->second;
  lose(peer, "lost the connection to " + spoken(peer));
}

void Network::lose(const std::string& peer, const std::string& cause) {
  const auto entry = links_.extract(peer);
  if (entry.mapped().remote) peers_by_remote_.erase(entry.mapped().remote->id());
  // Actors hear of the loss first, so that a failed call's continuation sees the new state.
  if (routes_.lost) routes_.lost({peer, entry.mapped().up, cause});
  fail_calls([&](const Call& call) { return call.peer == peer; }, cause);
}

void Network::complete(uint64_t call, wire::Answer answer) {
  auto entry = calls_.extract(call);
  if (!entry) return;
  entry.mapped().mailbox->post(
      [done = std::move(entry.mapped().done), answer = std::make_shared<wire::Answer>(std::move(answer))] {
        done(*answer);
      });
}

void Network::fail_calls(const std::function<bool(const Call&)>& which, const std::string& cause) {
  std::vector<uint64_t> failed;
  for (const auto& [id, call] : calls_) {
    if (which(call)) failed.push_back(id);
  }
  for (const uint64_t id : failed) complete(id, Failure{FailureKind::unavailable, cause});
}

// CAF's heartbeats watch the connection. These pings also end a link that only one side still has.
void Network::beat() {
  const auto now = Clock::now();
  fail_calls([&](const Call& call) { return call.deadline < now; }, "a node did not answer in time");

  std::vector<std::string> silent;
  const std::string ping = wire::encode(wire::Envelope{0, wire::Ping{}});
  for (auto& [peer, link] : links_) {
    if (link.up) link.remote->send(ping);
    const Milliseconds patience = link.up ? 2 * options_.peer_timeout : kWelcomeTime;
    if (link.remote && ++link.silent_beats * kHeartbeat > patience) silent.push_back(peer);
  }
  for (const std::string& peer : silent) lose(peer, spoken(peer) + " does not answer");
}

}  // namespace troupe
