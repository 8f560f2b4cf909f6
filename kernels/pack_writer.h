#pragma once

#include "kernels/pack_layout.h"

namespace troupe::kernels {

// Lays out a pack in the plainest way, from row-major matrices, for tests and benchmarks. A server uses
// PackDraft, which never holds the arrays twice.
class PackWriter {
 public:
  PackWriter(int sites, int vocab);

  SiteChange& site(int index) { return directory_.sites.at(index); }
  // Sets the site's rank, scale, sizes, `down` and `up`.
  void set_low_rank(int index, int rank, float scale, std::span<const float> down, std::span<const float> up);
  // Each array follows the one before, from the next whole tile.
  TileIndex add_bytes(std::span<const std::byte> bytes);
  TileIndex add_floats(std::span<const float> values);
  TileIndex add_ids(std::span<const int32_t> ids);
  TileIndex add_rows(std::span<const Bf16> rows, int width);

  const PackDirectory& directory() const { return directory_; }
  size_t size() const { return tiles_.size() * sizeof(Bf16); }
  // `out` has size() bytes.
  void copy_to(std::span<std::byte> out) const;

 private:
  TileIndex add_tiles(size_t count);
  Bf16* at(TileIndex tile) { return tiles_.data() + size_t{tile} * kTileBytes / sizeof(Bf16); }

  PackDirectory directory_;
  std::vector<Bf16> tiles_;
};

}  // namespace troupe::kernels
