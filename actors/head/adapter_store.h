#pragma once

#include "actors/head/head.h"

namespace troupe {

std::unique_ptr<Recipient<wire::ToStore>> start_adapter_store(Network& network, const HeadParts& parts);

}  // namespace troupe
