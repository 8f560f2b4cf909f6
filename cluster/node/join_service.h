#pragma once

#include <thread>

#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"
#include "cluster/keys/join_token.h"
#include "troupe/client.h"

namespace troupe {

// On the head: gives a machine that shows an unused token its keys and the cluster's settings.
class JoinService {
 public:
  JoinService(StateDir state, NodeSpec head, client::Client client);
  ~JoinService();

 private:
  void accept_until(const std::stop_token& stop) const;
  void talk_to(const Descriptor& peer) const;
  JoinReply admit(const JoinClaim& claim, const JoinRequest& request) const;
  bool is_taken(const std::string& name) const;

  StateDir state_;
  NodeSpec head_;
  client::Client client_;
  Authority authority_;
  Descriptor listener_;
  std::jthread thread_;
};

}  // namespace troupe
