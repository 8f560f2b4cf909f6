#pragma once

#include "actors/system/actor.h"
#include "runtime/store/library.h"

namespace troupe {

// Keeps the stored tenants and everybody's usage, and reads the audit trail.
std::unique_ptr<Recipient<wire::ToAccounts>> start_accounts(Network& network,
                                                            std::shared_ptr<Library> library);

}  // namespace troupe
