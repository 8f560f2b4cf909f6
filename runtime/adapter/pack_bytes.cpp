#include "runtime/adapter/pack_bytes.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "runtime/adapter/changes.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

using kernels::kTileBytes;
using kernels::TokenId;

// Then come the invocation's tokens, zeros up to a whole tile, and the tiles.
struct PackHeader {
  uint64_t checksum;  // of all that follows it
  uint32_t layout_version;
  uint32_t sites;
  int32_t vocab;
  uint32_t invocation_length;
};

size_t tiles_offset(const PackHeader& header) { return pack_header_bytes(header.invocation_length); }

uint64_t checksum_of(std::span<const std::byte> pack) {
  return XXH3_64bits(pack.data() + sizeof(uint64_t), pack.size() - sizeof(uint64_t));
}

template <class Value>
std::vector<Value> read_array(std::span<const std::byte> bytes, size_t count) {
  std::vector<Value> values(count);
  std::ranges::copy(bytes.first(count * sizeof(Value)), reinterpret_cast<std::byte*>(values.data()));
  return values;
}

Pack view_pack(kernels::HostBytes storage, size_t size, const PackHeader& header) {
  const std::span<const std::byte> bytes(storage.get(), size);
  const auto tiles = bytes.subspan(tiles_offset(header));
  return {.storage = std::move(storage),
          .tiles = tiles,
          .directory = {read_array<kernels::SiteChange>(tiles, header.sites), header.vocab},
          .invocation = read_array<TokenId>(bytes.subspan(sizeof header), header.invocation_length),
          .bytes = bytes};
}

// Whether the kernels can follow this entry without leaving the pack or their buffers.
bool is_sound(const kernels::SiteChange& entry, const Module& module, const Pack& pack) {
  const ModuleSize size = module_size(module, pack.directory.vocab);
  const auto holds = [&](kernels::TileIndex first, size_t bytes) {
    return first != 0 && size_t{first} * kTileBytes + bytes <= pack.tiles.size();
  };
  const auto holds_matrix = [&](kernels::TileIndex first, size_t rank, size_t width) {
    return holds(first, kernels::matrix_tiles(rank, width) * kTileBytes);
  };
  if (module.experts > 0 && entry.rank != 0) {
    const auto holds_all = [&](kernels::TileIndex first, size_t step, size_t width) {
      const size_t tiles = kernels::matrix_tiles(entry.rank, width);
      return step == 0 || (step == tiles && holds(first, module.experts * tiles * kTileBytes));
    };
    if (entry.rank > kernels::kMaxExpertRank || !holds_all(entry.down, entry.down_step, size.inputs) ||
        !holds_all(entry.up, entry.up_step, size.outputs)) {
      return false;
    }
  } else if (entry.down_step != 0 || entry.up_step != 0) {
    return false;
  }
  if (module.experts > 0 && (entry.gain != 0 || entry.shift != 0)) return false;
  if (entry.rank != 0 &&
      !(module.kind != ModuleKind::norm && entry.rank % kernels::kTileRanks == 0 &&
        entry.rank <= kMaxAdapterRank && std::cmp_equal(entry.inputs, size.inputs) &&
        std::cmp_equal(entry.outputs, size.outputs) && holds_matrix(entry.down, entry.rank, size.inputs) &&
        holds_matrix(entry.up, entry.rank, size.outputs))) {
    return false;
  }
  for (const kernels::TileIndex vector : {entry.gain, entry.shift}) {
    if (vector != 0 && !holds(vector, size.outputs * sizeof(float))) return false;
  }

  if (entry.labels != 0) {
    return module.kind == ModuleKind::head && entry.labels <= kernels::kMaxLabels && entry.row_count == 0 &&
           holds(entry.score, sizeof(float) * entry.labels * module.columns);
  }
  const int added = size.rows - module.rows;
  if (entry.row_count == 0) return added <= 0;
  if (!(is_embedding(module) || module.kind == ModuleKind::head) ||
      !holds(entry.row_ids, entry.row_count * sizeof(int32_t)) ||
      !holds_matrix(entry.rows, entry.row_count, module.columns)) {
    return false;
  }
  const auto ids =
      read_array<int32_t>(pack.tiles.subspan(size_t{entry.row_ids} * kTileBytes), entry.row_count);
  return ids.front() >= 0 && ids.back() < size.rows &&
         std::ranges::adjacent_find(ids, std::greater_equal{}) == ids.end() &&
         ids.end() - std::ranges::lower_bound(ids, module.rows) >= added;
}

}  // namespace

size_t pack_header_bytes(size_t invocation_length) {
  return tiles_holding(sizeof(PackHeader) + invocation_length * sizeof(TokenId)) * kTileBytes;
}

Pack seal_pack(const kernels::PackDirectory& directory, size_t tile_count, const WriteTiles& write,
               std::span<const TokenId> invocation, const HostAllocator& allocate) {
  PackHeader header{0, kernels::kPackLayoutVersion, static_cast<uint32_t>(directory.sites.size()),
                    directory.vocab, static_cast<uint32_t>(invocation.size())};
  const size_t size = tiles_offset(header) + tile_count * kTileBytes;
  kernels::HostBytes storage = allocate(size);
  const std::span bytes(storage.get(), size);
  std::memset(bytes.data(), 0, size);
  std::memcpy(bytes.data(), &header, sizeof header);
  std::ranges::copy(std::as_bytes(invocation), &bytes[sizeof header]);
  write(bytes.subspan(tiles_offset(header)));
  header.checksum = checksum_of(bytes);
  std::memcpy(bytes.data(), &header, sizeof header);
  return view_pack(std::move(storage), size, header);
}

Pack seal_pack(const kernels::PackWriter& writer, std::span<const TokenId> invocation,
               const HostAllocator& allocate) {
  const auto write = [&](std::span<std::byte> zeros) { writer.copy_to(zeros); };
  return seal_pack(writer.directory(), writer.size() / kTileBytes, write, invocation, allocate);
}

Pack open_pack(kernels::HostBytes storage, size_t size, const Architecture& architecture) {
  if (size < kTileBytes || size % kTileBytes != 0) refuse("a pack of {} bytes is cut short", size);
  PackHeader header{};
  std::memcpy(&header, storage.get(), sizeof header);
  if (header.checksum != checksum_of({storage.get(), size}))
    refuse("a pack is damaged: its checksum is wrong");
  if (header.layout_version != kernels::kPackLayoutVersion) {
    refuse("a pack has layout {}, and this node uses layout {}", header.layout_version,
           kernels::kPackLayoutVersion);
  }
  if (header.sites != architecture.modules.size() || header.vocab < 1 ||
      header.vocab > architecture.shape.vocab + kernels::kMaxAddedTokens ||
      tiles_offset(header) + header.sites * sizeof(kernels::SiteChange) > size) {
    refuse("a pack was made for another model");
  }
  Pack pack = view_pack(std::move(storage), size, header);
  for (size_t site = 0; site < header.sites; ++site) {
    const Module& module = architecture.modules[site];
    if (!is_sound(pack.directory.sites[site], module, pack))
      refuse("a pack doesn't fit this model's {}", module.path);
  }
  return pack;
}

}  // namespace troupe
