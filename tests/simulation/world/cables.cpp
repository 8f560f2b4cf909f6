#include "tests/simulation/world/cables.h"

#include <algorithm>

#include "runtime/common/error.h"

namespace troupe::simulation {
namespace {

constexpr Duration kHeartbeat = 250ms;
constexpr Duration kRetransmission = 200ms;
constexpr Duration kTicketLife = 10s;

std::pair<std::string, std::string> in_order(const std::string& one, const std::string& other) {
  return std::minmax(one, other);
}

}  // namespace

class Cables::CableRemote final : public Remote {
 public:
  CableRemote(Cables& cables, const CableRef& cable, int from)
      : cables_(cables), cable_(cable), from_(from), id_((*cable)[1 - from].process->id) {}

  void send(std::string bytes) const override {
    const CableRef cable = cable_.lock();
    if (!cable || !(*cable)[from_].open) return;
    cables_.bytes_sent_ += bytes.size();
    cables_.send(cable, from_, std::move(bytes));
  }
  const std::string& id() const override { return id_; }

 private:
  Cables& cables_;
  const std::weak_ptr<Cable> cable_;
  const int from_;
  const std::string id_;
};

// A transfer takes no time of its own: the thread that makes it is delayed.
class Cables::CableTransfers final : public Transfers {
 public:
  CableTransfers(Cables& cables, ProcessRef process) : cables_(cables), process_(std::move(process)) {}

  Ticket offer(Payload payload) override {
    Ticket ticket{process_->host, 0, std::to_string(cables_.world_.draw()), payload.bytes.size()};
    cables_.offers_[ticket.secret] = {process_, std::move(payload)};
    cables_.world_.after(kTicketLife,
                         [&offers = cables_.offers_, secret = ticket.secret] { offers.erase(secret); });
    return ticket;
  }

  std::string fetch(const Ticket& ticket, std::span<std::byte> into, const std::string&) override {
    const auto offer = cables_.offers_.extract(ticket.secret);
    if (!offer || !cables_.world_.runs(*offer.mapped().source) ||
        cables_.is_cut(process_->host, ticket.host) || cables_.transfer_fails()) {
      fail(ErrorKind::unavailable, "the transfer from {} failed", ticket.host);
    }
    std::ranges::copy(offer.mapped().payload.bytes, into.begin());
    return "simulated";
  }

  std::string fetch(const Ticket&, Scatter, const std::string&) override {
    throw Finding("a transfer went straight into a pool, which it can't reach");
  }
  bool reaches_gpu_memory() const override { return false; }
  void abort(const std::string&) override {}
  void close() override {}

 private:
  Cables& cables_;
  const ProcessRef process_;
};

Cables::Cables(World& world, Duration peer_timeout) : world_(world), peer_timeout_(peer_timeout) {
  world_.every(kHeartbeat, [this] { exchange_heartbeats(); });
}

std::unique_ptr<Transfers> Cables::transfers_of(const ProcessRef& process) {
  return std::make_unique<CableTransfers>(*this, process);
}

void Cables::connect(const ProcessRef& from, const client::Address& address,
                     const client::Callback<RemoteRef>& done) {
  world_.schedule(world_.delay(3ms, 50ms), from,
                  [=, this, began = world_.now()] { try_connect(from, address, began, done); });
}

void Cables::try_connect(const ProcessRef& from, const client::Address& address, Instant began,
                         const client::Callback<RemoteRef>& done) {
  const auto give_up = [&](const char* cause) {
    done(client::Failure{client::FailureKind::unavailable, cause});
  };
  const ProcessRef to = listeners_[{address.host, address.port}];
  const Duration spent = world_.now() - began;
  const bool cut = is_cut(from->host, address.host);
  if (cut && spent > peer_timeout_ / 2) return give_up("the connection timed out");
  if (!cut && (!to || !to->alive)) return give_up("the connection was refused");
  if (spent > std::min<Duration>(peer_timeout_, 10s)) return give_up("the handshake failed");

  if (!cut && world_.runs(*to)) {
    CableRef& cable = cables_[in_order(from->id, to->id)];
    if (!cable || (!(*cable)[0].open && !(*cable)[1].open)) {
      cable = std::make_shared<Cable>(Cable{End{from, true, world_.now()}, End{to, true, world_.now()}});
      for (const int end : {0, 1}) (*cable)[end].remote = std::make_shared<CableRemote>(*this, cable, end);
    }
    // CAF keeps one connection to a process, and turns a second away until it has seen the first end.
    const End& own = (*cable)[(*cable)[0].process == from ? 0 : 1];
    if (own.open) return done(own.remote);
  }
  world_.schedule(40ms, from, [=, this] { try_connect(from, address, began, done); });
}

void Cables::send(const CableRef& cable, int from, std::optional<std::string> bytes) {
  End& other = (*cable)[1 - from];
  if (!other.open) return;
  other.arriving.push_back(std::move(bytes));
  world_.schedule(world_.delay(1ms, 50ms), other.process, [=, this] { arrive(cable, 1 - from); });
}

// Takes the oldest, so that delays change no order.
void Cables::arrive(const CableRef& cable, int at) {
  End& end = (*cable)[at];
  if (!end.open || end.arriving.empty()) return;
  if (is_cut(end.process->host, (*cable)[1 - at].process->host))
    return world_.schedule(kRetransmission, end.process, [=, this] { arrive(cable, at); });
  std::optional<std::string> bytes = std::move(end.arriving.front());
  end.arriving.pop_front();
  if (!bytes) return close(cable, at);
  end.process->gateway->received(end.remote, std::move(*bytes));
}

void Cables::close(const CableRef& cable, int at) {
  End& end = (*cable)[at];
  if (!std::exchange(end.open, false)) return;
  end.arriving.clear();
  send(cable, at, std::nullopt);
  if (end.process->alive) end.process->gateway->disconnected(end.remote->id());
}

void Cables::exchange_heartbeats() {
  std::erase_if(cables_, [](const auto& each) { return !(*each.second)[0].open && !(*each.second)[1].open; });
  for (const auto& entry : cables_) {
    const CableRef& cable = entry.second;
    const bool cut = is_cut((*cable)[0].process->host, (*cable)[1].process->host);
    for (const int at : {0, 1}) {
      End& end = (*cable)[at];
      const End& other = (*cable)[1 - at];
      if (!cut && other.open && world_.runs(*other.process)) end.heard = world_.now();
      if (end.open && world_.now() - end.heard > peer_timeout_)
        world_.schedule(world_.up_to(kHeartbeat), end.process, [=, this] { close(cable, at); });
    }
  }
}

void Cables::cut(const std::string& one, const std::string& other, Duration time) {
  Instant& until = cut_until_[in_order(one, other)];
  until = std::max(until, world_.now() + time);
}

bool Cables::is_cut(const std::string& one, const std::string& other) const {
  if (cut_until_.empty()) return false;
  const auto found = cut_until_.find(in_order(one, other));
  return found != cut_until_.end() && found->second > world_.now();
}

void Cables::reset(const std::string& one, const std::string& other) {
  for (const auto& entry : cables_) {
    const CableRef& cable = entry.second;
    if (in_order((*cable)[0].process->host, (*cable)[1].process->host) != in_order(one, other)) continue;
    for (const int at : {0, 1})
      world_.schedule(world_.up_to(100ms), (*cable)[at].process, [=, this] { close(cable, at); });
  }
}

void Cables::close_all(const Process& process) {
  for (const auto& [ids, cable] : cables_) {
    for (const int at : {0, 1}) {
      if ((*cable)[at].process.get() == &process) close(cable, at);
    }
  }
  std::erase_if(offers_, [&](const auto& each) { return each.second.source.get() == &process; });
}

}  // namespace troupe::simulation
