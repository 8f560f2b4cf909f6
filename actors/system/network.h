#pragma once

#include <map>
#include <mutex>

#include "actors/protocol/failure.h"
#include "actors/protocol/messages.h"
#include "actors/system/platform.h"

namespace troupe {

// Who sent a message, and where its answer goes.
struct Sender {
  std::string peer;
  uint64_t call = 0;  // 0: no answer is expected
};

// Messages to and from the peer may have been lost.
struct LostPeer {
  std::string peer;
  bool was_reached = false;  // false: it was never connected
  std::string cause;
  bool was_silent = false;  // a connection was made, but no Welcome came over it
};

// A peer's name for people.
std::string spoken(const std::string& peer);

// Hands what arrives to this process's actors. Neither may block.
struct Routes {
  std::function<void(const Sender&, wire::Body)> deliver;  // throws if there is nobody to take it
  std::function<void(const LostPeer&)> lost;
};

// Carries messages between peers by name, this process included. Any thread may call it, and no call blocks.
// Messages between two peers arrive in order or, if they may not have, both hear of a LostPeer.
class Network final : private Gateway {
 public:
  // Any `name` but the head's gets an ending that no other process has.
  Network(Platform& platform, const std::string& name);
  ~Network() override { close(); }

  const std::string& self() const { return self_; }
  // Valid until close().
  Platform& platform() const { return platform_; }
  uint64_t unique_id();

  // Until this is called it turns peers away, and is not connected even to itself.
  void set_routes(Routes routes);
  // The first message to a peer with addresses connects to it. Others must connect to us.
  void set_addresses(const std::string& peer, std::vector<client::Address> addresses);
  // Tries this address first from now on, and ends a link that was made through another.
  void redirect(const std::string& peer, const client::Address& address);
  // The latest leader that this peer has heard of. A head that is greeted with a later one than its own turns
  // all away from then on, so no node goes back from new names to old ones.
  void raise_epoch(int epoch);
  int epoch() const;
  size_t count_addresses(const std::string& peer) const;
  bool connected(const std::string& peer) const;

  // Refuses a message that is too long.
  void send(const std::string& peer, wire::Body body) { transmit(peer, {0, std::move(body)}); }
  // `done` runs once in `executor`: with the answer, or with a Failure when the peer is lost or time is up.
  void ask(const std::string& peer, wire::Body question, Milliseconds timeout,
           std::shared_ptr<Executor> executor, std::function<void(wire::Answer&)> done);
  void answer(const Sender& asker, wire::Answer answer);
  // Says that a message was not acted on. If it expects no answer, its peer is lost, which both sides mend.
  void reject(const Sender& sender, const Failure& cause);

  // Loses every peer, this process too, and stops the platform. Later questions fail at once.
  void close();

 private:
  struct Link {
    RemoteRef remote;  // null while connecting
    bool up = false;   // the peer has answered
    std::vector<std::string> unsent;
    int ticks_unanswered = 0;
    uint64_t dial = 0;  // the id of the latest dial; earlier ones' results are ignored
    client::Address address;
  };

  struct Call {
    std::string peer;
    Instant deadline;
    std::shared_ptr<Executor> executor;
    std::function<void(wire::Answer&)> done;
  };

  void received(const RemoteRef& from, std::string bytes) override;
  void disconnected(const std::string& id) override;
  void transmit(const std::string& peer, wire::Envelope envelope);
  void tick();

  // These need the lock.
  void dial(const std::string& peer, size_t address, const std::string& last_cause);
  void dialed(const std::string& peer, size_t address, uint64_t dial_id, Result<RemoteRef> remote);
  void arrive(const std::string& peer, wire::Envelope envelope);
  void greet(const RemoteRef& from, const wire::Hello& hello);
  void bring_up(Link& link);
  void hang_up(const std::string& peer, const std::string& cause);
  void lose(const std::string& peer, const std::string& cause);
  void complete(uint64_t call, wire::Answer answer);
  void fail_calls(const std::function<bool(const Call&)>& which, const std::string& cause);

  Platform& platform_;
  const std::string self_;
  // Recursive, since delivering a message may send an answer.
  mutable std::recursive_mutex mutex_;
  bool closed_ = false;
  int epoch_ = 0;
  bool superseded_ = false;  // it is a head, and a node has told it of a later leader
  Routes routes_;
  std::map<std::string, std::vector<client::Address>> addresses_;
  std::map<std::string, Link> links_;
  std::map<std::string, std::string> peers_by_remote_;
  std::map<uint64_t, Call> calls_;
  uint64_t last_id_;  // begins at random, so that a late answer to an earlier process matches nothing
  std::shared_ptr<Mailbox> timer_;
};

// Gives `done` an answer of the type that its question expects.
template <class T>
std::function<void(wire::Answer&)> expecting(Callback<T> done) {
  return [done = std::move(done)](wire::Answer& answer) {
    if (auto* value = std::get_if<T>(&answer)) return done(std::move(*value));
    const auto* failure = std::get_if<Failure>(&answer);
    done(failure ? *failure : Failure{FailureKind::internal, "a node gave the wrong kind of answer"});
  };
}

}  // namespace troupe
