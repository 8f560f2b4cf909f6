#include "kernels/pack_writer.h"

#include <cstring>

namespace troupe::kernels {
namespace {

size_t tiles_for(size_t bytes) { return (bytes + kTileBytes - 1) / kTileBytes; }

}  // namespace

PackWriter::PackWriter(int sites, int vocab) : directory_{std::vector<SiteChange>(sites), vocab} {
  add_tiles(tiles_for(sites * sizeof(SiteChange)));
}

void PackWriter::set_low_rank(int index, int rank, float scale, std::span<const float> down,
                              std::span<const float> up) {
  SiteChange& change = site(index);
  change.rank = tiles_down(rank) * kTileRanks;
  change.scale = scale;
  change.inputs = down.size() / rank;
  change.outputs = up.size() / rank;
  change.down = add_tiles(matrix_tiles(rank, change.inputs));
  change.up = add_tiles(matrix_tiles(rank, change.outputs));

  Bf16* down_tiles = at(change.down);
  for (int r = 0; r < rank; ++r) {
    for (size_t input = 0; input < change.inputs; ++input) {
      down_tiles[down_index(r, input, change.inputs)] = to_bf16(down[size_t{change.inputs} * r + input]);
    }
  }
  Bf16* up_tiles = at(change.up);
  for (size_t output = 0; output < change.outputs; ++output) {
    for (int r = 0; r < rank; ++r) up_tiles[up_index(output, r, rank)] = to_bf16(up[output * rank + r]);
  }
}

TileIndex PackWriter::add_floats(std::span<const float> values) { return add_bytes(std::as_bytes(values)); }

TileIndex PackWriter::add_ids(std::span<const int32_t> ids) { return add_bytes(std::as_bytes(ids)); }

TileIndex PackWriter::add_rows(std::span<const Bf16> rows, int width) {
  const size_t count = rows.size() / width;
  const TileIndex first = add_tiles(matrix_tiles(count, width));
  Bf16* tiles = at(first);
  for (size_t row = 0; row < count; ++row) {
    for (int column = 0; column < width; ++column) {
      tiles[down_index(row, column, width)] = rows[row * width + column];
    }
  }
  return first;
}

void PackWriter::copy_to(std::span<std::byte> out) const {
  std::memcpy(out.data(), tiles_.data(), size());
  std::memcpy(out.data(), directory_.sites.data(), directory_.sites.size() * sizeof(SiteChange));
}

TileIndex PackWriter::add_tiles(size_t count) {
  const size_t first = size() / kTileBytes;
  tiles_.resize((first + count) * kTileBytes / sizeof(Bf16));
  return first;
}

TileIndex PackWriter::add_bytes(std::span<const std::byte> bytes) {
  const TileIndex first = add_tiles(tiles_for(bytes.size()));
  std::memcpy(at(first), bytes.data(), bytes.size());
  return first;
}

}  // namespace troupe::kernels
