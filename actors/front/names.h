#pragma once

#include "actors/system/actor.h"
#include "runtime/policy/lru.h"

namespace troupe {

// A front's copy of the names in use. The store keeps it current, and while the head is away it serves as it
// stands. Part of the front's actor, in which its callbacks run.
class Names {
 public:
  Names(Network& network, ActorRef<wire::FrontMessage> owner, wire::Version base);

  void resolve(const client::Model& model, const std::optional<client::Blend>& blend,
               const Callback<wire::Version>& done);
  // Of the names known here.
  client::AdapterPage list(const client::AdapterQuery& query) const;

  void subscribe();
  void head_lost() { subscribed_ = false; }
  void changed(const wire::NameChanged& change);

 private:
  struct Known {
    wire::Version version;
    int subscription = 0;  // changes between two subscriptions have been missed
  };

  void ask_store(const wire::Resolve& question, const Callback<wire::Version>& done, int tries_left);

  Network& network_;
  ActorRef<wire::FrontMessage> owner_;
  wire::Version base_;
  Lru<Known> known_{65536};
  int subscription_ = 0;
  bool subscribed_ = false;
};

}  // namespace troupe
