#pragma once

// All that actors take from the world: time, chance, threads and connections. CAF provides it to a real
// process, and tests/simulation to a simulated one.

#include "runtime/common/executor.h"
#include "runtime/policy/clock.h"
#include "troupe/client.h"

namespace troupe {

// Runs an actor's tasks one at a time, in order.
class Mailbox : public Executor {
 public:
  virtual void post_after(Milliseconds delay, Task task) = 0;
};

// Another process, at the end of a connection.
class Remote {
 public:
  virtual ~Remote() = default;
  virtual void send(std::string bytes) const = 0;
  // The same for every Remote of one process.
  virtual const std::string& id() const = 0;
};
using RemoteRef = std::shared_ptr<const Remote>;

// Hears what reaches this process, one call at a time.
class Gateway {
 public:
  virtual ~Gateway() = default;
  virtual void received(const RemoteRef& from, std::string bytes) = 0;
  // It is called only for a remote that has sent something.
  virtual void disconnected(const std::string& id) = 0;
};

enum class Threading { shared, own_thread };

// Any thread may call it. No Mailbox and no Remote may outlive it.
class Platform {
 public:
  virtual ~Platform() = default;

  virtual Instant now() const = 0;
  virtual uint64_t random() = 0;  // never 0
  virtual int cores() const = 0;

  // `end_turn` follows each task. If either throws, the actor ends and `on_crash` hears of it.
  virtual std::shared_ptr<Mailbox> spawn(Threading threading, Task end_turn) = 0;
  virtual std::unique_ptr<Threads> start_threads(int count) = 0;
  // Ends every actor and the gateway, and waits for the tasks that have begun.
  virtual void stop() = 0;

  // Call it once, before the two below.
  virtual void open(Gateway& gateway) = 0;
  // Returns the port.
  virtual int listen(const client::Address& address) = 0;
  // `done` runs later, on any thread.
  virtual void connect(const client::Address& address, client::Callback<RemoteRef> done) = 0;
};

struct PlatformOptions {
  client::Credentials credentials;
  Milliseconds peer_timeout{2000};  // a peer that is silent this long is dropped
  int threads = 2;                  // that the actors share
  std::function<void(const std::string& cause)> on_crash;
};

// Refuses credentials that don't belong together.
std::unique_ptr<Platform> start_caf(PlatformOptions options);

}  // namespace troupe
