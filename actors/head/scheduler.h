#pragma once

#include "actors/system/actor.h"
#include "runtime/policy/scaling.h"

namespace troupe {

// `identity` is the head's own, which every node must share.
std::unique_ptr<Recipient<wire::ToScheduler>> start_scheduler(Network& network, wire::Identity identity,
                                                              std::optional<Autoscaling> autoscaling,
                                                              std::optional<wire::Elected> elected);

}  // namespace troupe
