#pragma once

#include "actors/protocol/local.h"
#include "actors/system/network.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

struct FrontSettings {
  client::ModelInfo base;  // the fields that an adapter's text doesn't decide
  wire::TextPointer text;
  std::string version;  // of Troupe
};

// Takes clients' calls, and starts and ends the request actors.
ActorRef<wire::FrontMessage> spawn_front(Network& network, Transfers& transfers, FrontSettings settings);

}  // namespace troupe
