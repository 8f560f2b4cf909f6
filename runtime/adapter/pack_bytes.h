#pragma once

// A pack as one run of bytes, Pack::bytes, which caches pass to each other.

#include <string>
#include <string_view>

#include "runtime/adapter/pack.h"
#include "runtime/model/architecture.h"

namespace troupe {

// Names a pack. `base` is any text that differs when the base's weights or their quantisation do.
// The page size plays no part, as tiles fit any.
std::string pack_key(std::string_view content_hash, std::string_view base, int shard = 0, int shards = 1);

// Puts a header and a checksum before the writer's tiles.
Pack seal_pack(const kernels::PackWriter& writer, std::span<const kernels::TokenId> invocation,
               const HostAllocator& allocate);

// Takes over `size` received bytes with no copy. Throws an invalid Error unless the checksum holds and every
// array lies inside the pack and fits the model.
Pack open_pack(kernels::HostBytes storage, size_t size, const Architecture& architecture);

// A HostAllocator of ordinary memory, for where there is no device.
kernels::HostBytes allocate_plain(size_t bytes);

}  // namespace troupe
