#pragma once

#include "actors/system/actor.h"
#include "runtime/store/library.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

// No adapter may take `base_name`.
std::unique_ptr<Recipient<wire::ToStore>> start_adapter_store(Network& network, Transfers& transfers,
                                                              std::shared_ptr<Library> library,
                                                              std::string base_name);

}  // namespace troupe
