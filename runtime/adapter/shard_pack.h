#pragma once

#include "runtime/adapter/pack.h"
#include "runtime/model/sharding.h"

namespace troupe {

// A shard's part of a whole pack. The parts' outputs add up to the whole's wherever the base's do, so an
// adapter needs no collective of its own.
Pack shard_pack(const Pack& whole, const Architecture& architecture, const Sharding& sharding,
                const HostAllocator& allocate);

}  // namespace troupe
