#pragma once

// A pack as one run of bytes, Pack::bytes, which caches pass to each other.

#include "runtime/adapter/pack.h"
#include "runtime/model/architecture.h"

namespace troupe {

// Tiles that follow a writer's and are written straight into the pack, so that they are in memory only once.
struct TrailingTiles {
  size_t count = 0;
  std::function<void(std::span<std::byte> zeros)> write;
};

// Puts a header and a checksum before the tiles.
Pack seal_pack(const kernels::PackWriter& writer, std::span<const kernels::TokenId> invocation,
               const HostAllocator& allocate, const TrailingTiles& trailing = {});

// Takes over `size` received bytes with no copy. Throws an invalid Error unless the checksum holds and every
// array lies inside the pack and fits the model.
Pack open_pack(kernels::HostBytes storage, size_t size, const Architecture& architecture);

// A HostAllocator of ordinary memory, for where there is no device.
kernels::HostBytes allocate_plain(size_t bytes);

}  // namespace troupe
