#pragma once

#include "actors/front/transcript.h"
#include "actors/system/network.h"

namespace troupe {

struct RequestSettings {
  uint64_t id = 0;
  std::string client;  // a peer
  uint64_t generation = 0;
  int choice = 0;
  std::shared_ptr<const Prepared> prepared;
  ActorRef<wire::FrontMessage> front;
};

// It ends by telling its front, which then makes it quit.
ActorRef<wire::RequestMessage> spawn_request(Network& network, RequestSettings settings);

}  // namespace troupe
