#include "runtime/adapter/shard_pack.h"

#include <map>
#include <tuple>

#include "runtime/adapter/changes.h"
#include "runtime/adapter/pack_draft.h"

namespace troupe {
namespace {

using kernels::kTileBytes;
using kernels::kTileWidth;
using kernels::SiteChange;
using kernels::TileIndex;

// Shards are cut between tiles, so a part of a matrix is a choice of its tiles.
class PackCutter {
 public:
  explicit PackCutter(const Pack& whole)
      : whole_(whole), draft_(static_cast<int>(whole.directory.sites.size()), whole.directory.vocab) {}

  const PackDraft& draft() const { return draft_; }

  void cut(int site, const Module& module, const ModuleSlice& slice) {
    const SiteChange& from = whole_.directory.sites[site];
    SiteChange& to = draft_.site(site);
    if (from.labels != 0) {  // each shard has the whole hidden state
      to.labels = from.labels;
      to.score = draft_.add_view(bytes(from.score, 0, sizeof(float) * from.labels * module.columns));
    }
    if (from.row_count != 0) cut_rows(from, module, slice, to);
    if (slice.zero) return;

    const bool table = is_embedding(module);
    const int vocab = whole_.directory.vocab;
    // A table's outputs are its columns, and its inputs are one for each entry.
    const std::vector<Range> outputs = table                             ? std::vector{slice.columns}
                                       : module.kind == ModuleKind::head ? std::vector{Range{0, vocab}}
                                                                         : slice.rows;
    const Range inputs = table ? Range{0, static_cast<int>(from.inputs)} : slice.columns;

    if (from.rank != 0) {
      to.rank = from.rank;
      to.scale = from.scale;
      to.inputs = inputs.count;
      for (const Range& range : outputs) to.outputs += range.count;
      to.down_step = from.down_step == 0 ? 0 : kernels::matrix_tiles(to.rank, to.inputs);
      to.up_step = from.up_step == 0 ? 0 : kernels::matrix_tiles(to.rank, to.outputs);
      const auto cut_each = [&](TileIndex first, uint32_t step, const auto& cut_one) {
        const TileIndex start = draft_.next_tile();
        for (int expert = 0; expert < (step == 0 ? 1 : module.experts); ++expert)
          cut_one(first + expert * step);
        return start;
      };
      TileIndex& down =
          cut_downs_[{from.down, from.down_step, from.rank, from.inputs, inputs.first, inputs.count}];
      if (down == 0)
        down = cut_each(from.down, from.down_step,
                        [&](TileIndex one) { cut_columns(one, from.rank, from.inputs, inputs); });
      to.down = down;
      to.up = cut_each(from.up, from.up_step, [&](TileIndex one) { cut_outputs(one, from.rank, outputs); });
    }
    if (from.gain != 0) to.gain = cut_floats(from.gain, outputs);
    if (from.shift != 0 && slice.adds_bias) to.shift = cut_floats(from.shift, outputs);
  }

 private:
  std::span<const std::byte> bytes(TileIndex array, size_t offset, size_t count) const {
    return whole_.tiles.subspan(size_t{array} * kTileBytes + offset, count);
  }

  // Added tokens have no row in the base, so even a shard of zeros needs theirs.
  void cut_rows(const SiteChange& from, const Module& module, const ModuleSlice& slice, SiteChange& to) {
    to.row_count = from.row_count;
    to.row_ids = draft_.add_view(bytes(from.row_ids, 0, from.row_count * sizeof(int32_t)));
    TileIndex& rows =
        cut_rows_[{from.rows, from.row_count, slice.columns.first, slice.columns.count, slice.zero}];
    if (rows == 0) {
      rows = slice.zero ? draft_.add_tiles(kernels::matrix_tiles(from.row_count, slice.columns.count),
                                           [](std::span<std::byte>) {})
                        : cut_columns(from.rows, from.row_count, module.columns, slice.columns);
    }
    to.rows = rows;
  }

  TileIndex cut_columns(TileIndex down, size_t rank, size_t width, Range columns) {
    const TileIndex first = draft_.next_tile();
    for (size_t band = 0; band < kernels::tiles_down(rank); ++band) {
      const size_t skipped = band * kernels::tiles_across(width) + columns.first / kTileWidth;
      draft_.add_view(bytes(down, skipped * kTileBytes, kernels::tiles_across(columns.count) * kTileBytes));
    }
    return first;
  }

  void cut_outputs(TileIndex up, size_t rank, const std::vector<Range>& outputs) {
    for (const Range& range : outputs) {
      draft_.add_view(bytes(up, kernels::matrix_tiles(rank, range.first) * kTileBytes,
                            kernels::matrix_tiles(rank, range.count) * kTileBytes));
    }
  }

  TileIndex cut_floats(TileIndex array, const std::vector<Range>& outputs) {
    std::vector<std::byte> kept;
    for (const Range& range : outputs) {
      const auto part = bytes(array, range.first * sizeof(float), range.count * sizeof(float));
      kept.insert(kept.end(), part.begin(), part.end());
    }
    return draft_.add_copy(kept);
  }

  const Pack& whole_;
  PackDraft draft_;
  // Tables that share their rows in the whole pack share them here too, unless they are cut differently, as
  // GPT-2's positions and tokens are.
  std::map<std::tuple<TileIndex, uint32_t, int, int, bool>, TileIndex> cut_rows_;
  // Likewise the experts' gate and up projections go on sharing their lora_A.
  std::map<std::tuple<TileIndex, uint32_t, uint32_t, uint32_t, int, int>, TileIndex> cut_downs_;
};

}  // namespace

Pack shard_pack(const Pack& whole, const Architecture& architecture, const Sharding& sharding,
                const HostAllocator& allocate) {
  PackCutter cutter(whole);
  for (int site = 0; site < architecture.shape.sites; ++site)
    cutter.cut(site, architecture.modules[site], sharding.sites[site]);
  return cutter.draft().seal(whole.invocation, allocate);
}

}  // namespace troupe
