#pragma once

// What CAF's side and an actor's logic know of each other.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace troupe {

using Task = std::function<void()>;
using Milliseconds = std::chrono::milliseconds;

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
};

// Runs tasks on behalf of its owner. Any thread may post; what arrives after the owner's end is dropped.
class Mailbox {
 public:
  virtual ~Mailbox() = default;
  virtual void post(Task task) = 0;
};

// The address of an actor of this process. It handles messages and tasks one at a time, in order.
template <class Message>
class Inbox : public Mailbox {
 public:
  virtual void deliver(Sender from, Message message) = 0;
  virtual void notify(LostPeer lost) = 0;
  virtual void post_after(Milliseconds delay, Task task) = 0;
  virtual void quit() = 0;
};

template <class Message>
using ActorRef = std::shared_ptr<Inbox<Message>>;

template <class Message>
class Behavior {
 public:
  virtual ~Behavior() = default;
  virtual void receive(const Sender& from, Message message) = 0;
  virtual void peer_lost(const LostPeer&) {}
};

}  // namespace troupe
