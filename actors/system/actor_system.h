#pragma once

// All of Troupe's use of CAF, behind a header that doesn't include it: a file that does takes long to build.

#include "actors/system/mailbox.h"
#include "troupe/client.h"

namespace troupe {

// Another process's gateway actor, at the end of a TLS connection.
class Remote {
 public:
  virtual ~Remote() = default;
  virtual void send(std::string bytes) const = 0;
  // The same for every Remote of one process.
  virtual const std::string& id() const = 0;
};
using RemoteRef = std::shared_ptr<const Remote>;

// Hears what reaches this process's gateway actor, one call at a time.
class GatewayListener {
 public:
  virtual ~GatewayListener() = default;
  virtual void received(const RemoteRef& from, std::string bytes) = 0;
  // Of a remote that has sent something.
  virtual void disconnected(const std::string& id) = 0;
};

enum class Threading { shared, own_thread };

class ActorSystem {
 public:
  // Refuses credentials that don't belong together. A peer that is silent for `peer_timeout` is dropped.
  ActorSystem(const client::Credentials& credentials, Milliseconds peer_timeout, int threads,
              GatewayListener& listener);
  // Only after await_actors(). No ActorRef or RemoteRef may outlive it.
  ~ActorSystem();

  // Ends the gateway, and waits until every spawned actor has quit.
  void await_actors();

  // Returns the port.
  int listen(const client::Address& address);
  // Blocks. Throws Error(unavailable) with the cause.
  RemoteRef connect(const client::Address& address);

  // A typed actor that handles `Message` with `behavior`, and destroys it when it quits.
  template <class Message>
  ActorRef<Message> spawn(std::unique_ptr<Behavior<Message>> behavior, Threading threading);

 private:
  struct Caf;
  std::unique_ptr<Caf> caf_;
};

}  // namespace troupe
