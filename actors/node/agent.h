#pragma once

#include "actors/system/network.h"

namespace troupe {

struct AgentSettings {
  wire::Member member;
  wire::Identity identity;
  client::Address head;
  std::function<void(bool)> on_ready;
  std::function<void(const Failure&)> on_refused;
  std::function<void()> on_stop;
  std::vector<std::string> devices_elsewhere;  // see NodeSettings
};

// Speaks for its node: joins the cluster, again whenever the head has been away, and passes the head's news
// and questions on to the node's other actors.
ActorRef<wire::ToAgent> spawn_agent(Network& network, AgentSettings settings);

}  // namespace troupe
