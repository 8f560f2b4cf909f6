#pragma once

#include "actors/head/library.h"
#include "actors/system/network.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

// No adapter may take `base_name`.
ActorRef<wire::ToStore> spawn_adapter_store(Network& network, Transfers& transfers,
                                            std::unique_ptr<Library> library, std::string base_name);

}  // namespace troupe
