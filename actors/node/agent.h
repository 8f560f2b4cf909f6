#pragma once

#include "actors/system/actor.h"

namespace troupe {

struct AgentSettings {
  wire::Member member;
  wire::Identity identity;
  std::vector<client::Address> heads;
  Callback<bool> on_ready;  // a failure is the head's refusal
  std::function<void()> on_stop;
  std::vector<std::string> devices_elsewhere;  // see NodeSettings
  std::function<bool()> leads;                 // whether the head runs in this process
};

// Speaks for its node: joins the cluster, again whenever the head has been away, and passes the head's news
// and questions on to the node's other actors.
std::unique_ptr<Recipient<wire::ToAgent>> start_agent(Network& network, AgentSettings settings);

}  // namespace troupe
