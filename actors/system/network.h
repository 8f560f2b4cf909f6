#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "actors/protocol/failure.h"
#include "actors/protocol/messages.h"
#include "actors/system/actor_system.h"
#include "actors/system/thread_pool.h"

namespace troupe {

struct NetworkOptions {
  std::string self;  // this process's name as a peer
  client::Credentials credentials;
  Milliseconds peer_timeout{2000};
  int threads = 2;
};

// Hands what arrives to this process's actors. Neither may block.
struct Routes {
  std::function<void(const Sender&, wire::Body)> deliver;  // throws if there is nobody to take it
  std::function<void(const LostPeer&)> lost;
};

// A name that no other process has.
std::string unique_peer_name(const std::string& stem);
uint64_t random_id();

// Carries messages between peers by name, this process included. Any thread may call it, and no call blocks.
// Messages between two peers arrive in order or, if they may not have, both hear of a LostPeer.
class Network final : private GatewayListener {
 public:
  explicit Network(NetworkOptions options);
  ~Network() override;

  const std::string& self() const { return options_.self; }
  // Until close() returns.
  ActorSystem& system() { return *system_; }

  void set_routes(Routes routes);
  // The first message to a peer with an address connects to it. Others must connect to us.
  void set_addresses(std::map<std::string, std::vector<client::Address>> addresses);
  bool connected(const std::string& peer) const;

  // Refuses a message that is too long.
  void send(const std::string& peer, wire::Body body);
  // `done` runs once in `mailbox`: with the answer, or with a Failure when the peer is lost or time is up.
  void ask(const std::string& peer, wire::Body question, Milliseconds timeout,
           std::shared_ptr<Mailbox> mailbox, std::function<void(wire::Answer&)> done);
  void answer(const Sender& asker, wire::Answer answer);

  // Loses every peer, this process too, and waits for the actors to quit. Later questions fail at once.
  void close();

 private:
  using Clock = std::chrono::steady_clock;

  struct Link {
    RemoteRef remote;  // null while connecting
    bool up = false;   // the peer has answered
    std::vector<std::string> unsent;
    int silent_beats = 0;
  };

  struct Call {
    std::string peer;
    Clock::time_point deadline;
    std::shared_ptr<Mailbox> mailbox;
    std::function<void(wire::Answer&)> done;
  };

  void received(const RemoteRef& from, std::string bytes) override;
  void disconnected(const std::string& id) override;

  void transmit(const std::string& peer, wire::Envelope envelope);
  void dial(const std::string& peer, const std::vector<client::Address>& addresses);

  // These need the lock.
  void arrive(const std::string& peer, wire::Envelope envelope);
  void greet(const RemoteRef& from, const wire::Hello& hello);
  void bring_up(Link& link);
  void lose(const std::string& peer, const std::string& cause);
  void complete(uint64_t call, wire::Answer answer);
  void fail_calls(const std::function<bool(const Call&)>& which, const std::string& cause);
  void beat();

  const NetworkOptions options_;
  // Recursive, since delivering a message may send an answer.
  mutable std::recursive_mutex mutex_;
  std::condition_variable_any closing_;
  bool closed_ = false;
  Routes routes_;
  std::map<std::string, std::vector<client::Address>> addresses_;
  std::map<std::string, Link> links_;
  std::map<std::string, std::string> peers_by_remote_;
  std::map<uint64_t, Call> calls_;
  uint64_t last_call_ = random_id() / 2;  // so that a late answer to an earlier process matches nothing

  std::unique_ptr<ActorSystem> system_;
  ThreadPool dialers_{4};
  std::thread pacemaker_;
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
