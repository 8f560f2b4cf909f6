#include "runtime/adapter/pack_draft.h"

#include <algorithm>
#include <utility>

namespace troupe {

PackDraft::PackDraft(int sites, int vocab)
    : directory_{std::vector<kernels::SiteChange>(sites), vocab},
      tile_count_(tiles_holding(sites * sizeof(kernels::SiteChange))) {}

kernels::TileIndex PackDraft::add_tiles(size_t count, WriteTiles write) {
  arrays_.push_back({next_tile(), count, std::move(write)});
  tile_count_ += count;
  return arrays_.back().first;
}

kernels::TileIndex PackDraft::add_view(std::span<const std::byte> bytes) {
  return add_tiles(tiles_holding(bytes.size()),
                   [bytes](std::span<std::byte> zeros) { std::ranges::copy(bytes, zeros.begin()); });
}

kernels::TileIndex PackDraft::add_copy(std::span<const std::byte> bytes) {
  return add_tiles(tiles_holding(bytes.size()),
                   [copy = std::vector(bytes.begin(), bytes.end())](std::span<std::byte> zeros) {
                     std::ranges::copy(copy, zeros.begin());
                   });
}

Pack PackDraft::seal(std::span<const kernels::TokenId> invocation, const HostAllocator& allocate) const {
  const auto write = [this](std::span<std::byte> zeros) {
    std::ranges::copy(std::as_bytes(std::span(directory_.sites)), zeros.begin());
    for (const Array& array : arrays_)
      array.write(
          zeros.subspan(size_t{array.first} * kernels::kTileBytes, array.count * kernels::kTileBytes));
  };
  return seal_pack(directory_, tile_count_, write, invocation, allocate);
}

}  // namespace troupe
