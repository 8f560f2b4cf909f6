#pragma once

#include <spdlog/spdlog.h>

#include <algorithm>

#include "actors/system/network.h"

namespace troupe {

using namespace std::chrono_literals;

// For a question that needs no work but a look-up.
inline constexpr Milliseconds kQuickAnswer = 5s;
// For one that may need a download.
inline constexpr Milliseconds kSlowAnswer = 1h;

using Questions = std::vector<std::pair<std::string, wire::Body>>;  // each with its peer

template <class Peers>
Questions to_each(const Peers& peers, const wire::Body& question) {
  Questions questions;
  for (const std::string& peer : peers) questions.emplace_back(peer, question);
  return questions;
}

// Ends the node unless the invariant holds.
void expect(bool holds, const char* invariant);

// The base of every actor. Its parts ask, wait and start work through it too. Every callback runs in the
// actor, and one that throws ends the node. Its owner stops the platform before destroying it.
class Actor {
 public:
  explicit Actor(Network& network, Threading threading = Threading::shared);
  virtual ~Actor() = default;
  Actor(const Actor&) = delete;

  // Any thread may call these three.
  virtual void notify(const LostPeer& lost);
  void post(Task task) const { mailbox->post(std::move(task)); }
  Instant now() const { return network.platform().now(); }

  void after(Milliseconds delay, Task task) const { mailbox->post_after(delay, std::move(task)); }
  void every(Milliseconds period, const Task& task) const;
  std::unique_ptr<Threads> start_threads(int count) const { return network.platform().start_threads(count); }

  template <class T>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): clang-tidy 14 misses the move in a template
  void ask(const std::string& peer, wire::Body question, Milliseconds timeout, Callback<T> done) const {
    network.ask(peer, std::move(question), timeout, mailbox, expecting(std::move(done)));
  }
  // Asks several at once. The answers are in the order of the questions.
  void ask_each(Questions questions, Milliseconds timeout,
                std::function<void(std::vector<wire::Answer>&)> done) const;

  // A callback for another thread, which brings its result here.
  template <class T>
  Callback<T> here(Callback<T> done) const {
    return [mailbox = mailbox, done = std::move(done)](Result<T> result) {
      mailbox->post([done, result = std::move(result)]() mutable { done(std::move(result)); });
    };
  }

  // Runs `work`, which may block or throw, on the threads.
  template <class T>
  void offload(Threads& threads, std::function<T()> work, Callback<T> done) const {
    threads.post([work = std::move(work), done = here(std::move(done))] { done(attempt(work)); });
  }

  // What `work` throws rejects the sender's message. Unless that is an Error, or a lack of memory, the
  // actor's state is in doubt, and it ends the node too.
  void serve(const Sender& sender, const Task& work) const;

  // A callback that passes its value to `next`. If it gets a failure, or `next` throws, the asker gets that.
  template <class T>
  Callback<T> on_behalf_of(const Sender& asker, std::function<void(T&)> next) const {
    return [this, asker, next = std::move(next)](Result<T> result) {
      serve(asker, [&] { next(result.value()); });
    };
  }

  // A callback that answers with its result.
  template <class T>
  Callback<T> answering(const Sender& asker) const {
    return on_behalf_of<T>(asker, [this, asker](T& value) { network.answer(asker, std::move(value)); });
  }

  Network& network;
  const std::shared_ptr<Mailbox> mailbox;

 private:
  virtual void peer_lost(const LostPeer&) {}
  // After each message and each callback: the place to check invariants, and to send what was gathered.
  virtual void end_turn() {}
};

// How many times to try the head, kHeadRetryDelay apart: enough for it to restart, or for another to be
// elected.
inline constexpr Milliseconds kHeadRetryDelay = 250ms;
inline int tries_for_head(const Network& network) {
  return network.count_addresses(wire::kHead) > 1 ? 60 : 20;
}

// An actor that peers can send messages to. Any thread may deliver one.
template <class Message>
class Recipient : public Actor {
 public:
  using Actor::Actor;

  virtual void deliver(const Sender& from, Message message) {
    post([this, from, message = std::move(message)]() mutable {
      serve(from, [&] { receive(from, message); });
    });
  }

 protected:
  // For receive(): calls the actor's on(sender, alternative).
  template <class Self>
  static void unpack(Self& self, const Sender& from, Message& message) {
    std::visit([&](auto& chosen) { self.on(from, std::move(chosen)); }, message);
  }

 private:
  virtual void receive(const Sender& from, Message& message) = 0;
};

// Delivers the body if it is for that kind of actor, which this node may lack.
template <class Message>
void offer(const Sender& from, wire::Body& body, Recipient<Message>* actor, const char* role) {
  auto* message = std::get_if<Message>(&body);
  if (message && !actor) fail(ErrorKind::unavailable, "this node is not {}", role);
  if (message) actor->deliver(from, std::move(*message));
}

}  // namespace troupe
