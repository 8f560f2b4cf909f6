#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/adapter/pack.h"
#include "runtime/adapter/pack_bytes.h"

namespace troupe {

// A pack whose arrays have their places, but are written only when it is sealed. By then its size is known,
// so they go straight from their source into its memory, and are never held twice.
class PackDraft {
 public:
  PackDraft(int sites, int vocab);

  kernels::SiteChange& site(int index) { return directory_.sites.at(index); }

  // Each array follows the one before, from the next whole tile.
  kernels::TileIndex next_tile() const { return static_cast<kernels::TileIndex>(tile_count_); }
  kernels::TileIndex add_tiles(size_t count, WriteTiles write);
  // `bytes` must last until the pack is sealed.
  kernels::TileIndex add_view(std::span<const std::byte> bytes);
  kernels::TileIndex add_copy(std::span<const std::byte> bytes);

  Pack seal(std::span<const kernels::TokenId> invocation, const HostAllocator& allocate) const;

 private:
  struct Array {
    kernels::TileIndex first = 0;
    size_t count = 0;
    WriteTiles write;
  };

  kernels::PackDirectory directory_;
  size_t tile_count_ = 0;
  std::vector<Array> arrays_;
};

}  // namespace troupe
