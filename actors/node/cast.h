#pragma once

#include "actors/client/connection.h"
#include "actors/protocol/local.h"

namespace troupe {

// The actors of a node, any of which it may lack.
struct Cast {
  std::shared_ptr<client::Subscribers> client;
  ActorRef<wire::FrontMessage> front;
  ActorRef<wire::ToAgent> agent;
  ActorRef<wire::ToScheduler> scheduler;
  ActorRef<wire::ToStore> store;
  ActorRef<wire::CacheMessage> cache;
  std::vector<ActorRef<wire::WorkerMessage>> workers;

  template <class Visit>
  void for_each(Visit visit) const {
    const auto visit_present = [&](const auto&... actors) { ((actors ? visit(*actors) : void()), ...); };
    visit_present(front, agent, scheduler, store, cache);
    for (const auto& worker : workers) visit(*worker);
  }

  template <class Actor>
  static Actor& the(const std::shared_ptr<Actor>& actor, const char* role) {
    if (!actor) fail(ErrorKind::unavailable, "this node is not {}", role);
    return *actor;
  }

  void deliver(const Sender&, wire::ToClient& message) const {
    the(client, "a front").deliver(std::move(message));
  }
  void deliver(const Sender& from, wire::ToFront& message) const {
    the(front, "a front").deliver(from, std::move(message));
  }
  void deliver(const Sender& from, wire::ToAgent& message) const {
    the(agent, "serving").deliver(from, std::move(message));
  }
  void deliver(const Sender& from, wire::ToScheduler& message) const {
    the(scheduler, "the head").deliver(from, std::move(message));
  }
  void deliver(const Sender& from, wire::ToStore& message) const {
    the(store, "the head").deliver(from, std::move(message));
  }
  void deliver(const Sender& from, wire::ToCache& message) const {
    the(cache, "a worker").deliver(from, std::move(message));
  }
  void deliver(const Sender& from, wire::ToWorker& message) const {
    if (static_cast<size_t>(message.slot) >= workers.size())
      refuse("this node has no worker {}", message.slot);
    workers[message.slot]->deliver(from, std::move(message.message));
  }
  // The network handles the rest itself.
  void deliver(const Sender&, const auto&) const {}
};

}  // namespace troupe
