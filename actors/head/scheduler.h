#pragma once

#include "actors/system/network.h"
#include "runtime/policy/scaling.h"

namespace troupe {

// `identity` is the head's own, which every node must share.
ActorRef<wire::ToScheduler> spawn_scheduler(Network& network, wire::Identity identity,
                                            std::optional<Autoscaling> autoscaling);

}  // namespace troupe
