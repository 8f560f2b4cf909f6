#pragma once

// A pack as one run of bytes, Pack::bytes, which caches pass to each other.

#include "kernels/host_bytes.h"
#include "kernels/pack_writer.h"
#include "runtime/adapter/pack.h"
#include "runtime/model/architecture.h"

namespace troupe {

constexpr size_t tiles_holding(size_t bytes) {
  return (bytes + kernels::kTileBytes - 1) / kernels::kTileBytes;
}

using WriteTiles = std::function<void(std::span<std::byte> zeros)>;

// Puts a header and a checksum before the tiles, which begin with `directory`.
Pack seal_pack(const kernels::PackDirectory& directory, size_t tile_count, const WriteTiles& write,
               std::span<const kernels::TokenId> invocation, const HostAllocator& allocate);
Pack seal_pack(const kernels::PackWriter& writer, std::span<const kernels::TokenId> invocation,
               const HostAllocator& allocate);

// What comes before the tiles of a pack with so many tokens in its invocation.
size_t pack_header_bytes(size_t invocation_length);

// Takes over `size` received bytes with no copy. Throws an invalid Error unless the checksum holds and every
// array lies inside the pack and fits the model.
Pack open_pack(kernels::HostBytes storage, size_t size, const Architecture& architecture);

// A HostAllocator of ordinary memory, for where there is no device.
using kernels::allocate_plain;

}  // namespace troupe
