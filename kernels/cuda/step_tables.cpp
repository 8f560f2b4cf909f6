#include "kernels/cuda/step_tables.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace troupe::kernels::cuda {
namespace {

// Fewer keys than this are not worth a block of their own.
constexpr int kKeyChunkUnit = 128;

template <class T>
int count_of(const std::vector<T>& items) {
  return static_cast<int>(items.size());
}

int kv_length(const SequenceSlice& slice) { return slice.first_position + slice.token_count; }

struct AdapterSummary {
  int max_rank = 0;
  bool replaces_rows = false;
  int adapter = kNone;  // as in LoraTile
};

AdapterSummary summarise(const PackDirectory& directory, std::vector<uint8_t>& site_flags) {
  AdapterSummary summary;
  for (size_t site = 0; site < directory.sites.size(); ++site) {
    const SiteChange& change = directory.sites[site];
    site_flags.at(site) |= (change.rank != 0 ? kLowRank : 0) | (change.row_count != 0 ? kReplacedRows : 0) |
                           (change.gain != 0 || change.shift != 0 ? kGainOrShift : 0);
    summary.max_rank = std::max(summary.max_rank, static_cast<int>(change.rank));
    summary.replaces_rows |= change.row_count != 0;
  }
  return summary;
}

// Lists the tiles of runs of rows, each of which is given as one tile of any height.
class TileLister {
 public:
  TileLister(StepTables& tables, const Capacity& capacity) : tables_(tables), capacity_(capacity) {}

  // Returns the number of waves.
  int add_low_rank(std::vector<LoraTile> runs, TileUse shrink, TileUse expand) {
    // The longest items start first.
    std::ranges::stable_sort(runs, std::greater{}, &LoraTile::max_rank);
    std::vector<std::vector<LoraTile>> waves;
    int used = 0;
    for (LoraTile tile : cut(runs)) {
      const int floats = tile.rows * floats_per_row(tile);
      if (waves.empty() || used + floats > capacity_.scratch_floats) {
        waves.emplace_back();
        used = 0;
      }
      tile.scratch = used;
      used += floats;
      waves.back().push_back(tile);
    }
    for (const std::vector<LoraTile>& wave : waves) {
      add(wave, expand);
      add(by_ranks(wave), shrink);
    }
    return count_of(waves);
  }

  void add_head_rows(const std::vector<LoraTile>& runs) { add(cut(runs), kHeadRows); }

 private:
  int floats_per_row(const LoraTile& tile) const { return tile.max_rank * capacity_.sums_per_rank; }

  std::vector<LoraTile> cut(const std::vector<LoraTile>& runs) const {
    std::vector<LoraTile> tiles;
    for (const LoraTile& run : runs) {
      const int height = std::min(kLoraTileRows, capacity_.scratch_floats / std::max(1, floats_per_row(run)));
      if (height == 0)
        throw std::runtime_error("rank " + std::to_string(run.max_rank) + " is too high for a GPU");
      for (int done = 0; done < run.rows; done += height) {
        LoraTile& tile = tiles.emplace_back(run);
        tile.first_row += done;
        tile.rows = std::min(height, run.rows - done);
      }
    }
    return tiles;
  }

  static std::vector<LoraTile> by_ranks(const std::vector<LoraTile>& whole) {
    std::vector<LoraTile> tiles;
    for (LoraTile tile : whole) {
      for (; tile.first_rank < tile.max_rank; tile.first_rank += kShrinkRanks) tiles.push_back(tile);
    }
    return tiles;
  }

  // A graph's grid must suit any adapters, so a step that only decodes pads its lists by its rows alone.
  void add(std::vector<LoraTile> tiles, TileUse use) {
    const StepShape& shape = tables_.shape;
    const int size = count_of(tiles);
    const int expected = shape.prefill_blocks > 0 ? size : shape.rows * (use == kShrink ? 2 : 1);
    for (LoraTile& tile : tiles) tile.list_size = size;
    tiles.resize(std::max(size, expected));

    TileLists& lists = tables_.lists[use];
    lists.waves.push_back({count_of(lists.tiles), expected});
    lists.tiles.insert(lists.tiles.end(), tiles.begin(), tiles.end());
  }

  StepTables& tables_;
  const Capacity& capacity_;
};

void list_tokens(const StepPlan& plan, StepTables& tables) {
  tables.tokens.resize(tables.shape.rows);
  for (const SequenceSlice& slice : plan.slices) {
    for (int i = 0; i < slice.token_count; ++i) {
      TokenInfo& token = tables.tokens.at(slice.first_token + i);
      token.token = plan.tokens[slice.first_token + i];
      token.position = slice.first_position + i;
      token.kv_page = plan.page_of(slice, token.position / kPageTokens);
      token.long_rope = slice.long_rope;
      token.slice = static_cast<int>(&slice - plan.slices.data());
      tables.has_pending_tokens |= token.token < 0;
    }
  }
}

void list_outputs(const StepPlan& plan, const Capacity& capacity, StepTables& tables) {
  const auto pack_of = [&](int segment) {
    return segment == kNoSegment ? kNone : plan.segments.at(segment).first_page;
  };
  for (const SampleRow& row : plan.samples) tables.samples.push_back({row, pack_of(row.segment)});
  tables.samples.resize(tables.shape.sample_rows);
  int values = 0;
  for (const PooledRow& row : plan.pooled) {
    tables.pooled.push_back({row, pack_of(row.segment), values});
    values += row.labels > 0 ? row.labels : capacity.hidden;
  }
}

MatrixPlace place_of(TileIndex matrix, const AdapterSegment& segment, const StepPlan& plan,
                     uint32_t page_tiles) {
  const int first = segment.first_page + static_cast<int>(matrix / page_tiles);
  const int second = std::min(first + 1, segment.first_page + segment.page_count - 1);
  return {matrix % page_tiles, plan.pages.at(first) * page_tiles, plan.pages.at(second) * page_tiles, first};
}

// Works out where each update's matrices lie, which every block would otherwise do before its first load.
void list_updates(const StepPlan& plan, const std::vector<const AdapterSegment*>& segments,
                  const Capacity& capacity, StepTables& tables) {
  int count = 0;
  for (const uint8_t flags : tables.site_flags) {
    const bool updated = (flags & kLowRank) != 0;
    tables.first_update.push_back(updated ? count : kNone);
    if (updated) count += count_of(segments);
  }
  tables.updates.resize(count);

  const auto page_tiles = static_cast<uint32_t>(capacity.page_bytes() / kTileBytes);
  for (int adapter = 0; adapter < count_of(segments); ++adapter) {
    const AdapterSegment& segment = *segments[adapter];
    for (int site = 0; site < count_of(segment.directory->sites); ++site) {
      const SiteChange& change = segment.directory->sites[site];
      if (change.rank == 0) continue;
      tables.updates[tables.first_update[site] + adapter] = {
          place_of(change.down, segment, plan, page_tiles), place_of(change.up, segment, plan, page_tiles),
          static_cast<int>(change.rank), change.scale, static_cast<int>(change.outputs)};
    }
  }
}

void list_adapters(const StepPlan& plan, const Capacity& capacity, StepTables& tables) {
  tables.site_flags.resize(capacity.sites);
  std::vector<AdapterSummary> summaries;
  std::vector<const AdapterSegment*> with_tiles;
  std::vector<LoraTile> runs;
  for (const AdapterSegment& segment : plan.segments) {
    AdapterSummary& summary = summaries.emplace_back(summarise(*segment.directory, tables.site_flags));
    const int rank = summary.max_rank;
    tables.highest_rank = std::max(tables.highest_rank, rank);
    if (rank != 0) {
      summary.adapter = count_of(with_tiles);
      with_tiles.push_back(&segment);
      runs.push_back({segment.first_token, segment.token_count, segment.first_page, summary.adapter, rank});
    }
    for (int i = 0; i < segment.token_count; ++i) {
      TokenInfo& token = tables.tokens.at(segment.first_token + i);
      token.pack = segment.first_page;
      token.in_lora_tile = rank != 0;
    }
  }

  std::vector<LoraTile> head_runs;
  std::vector<LoraTile> runs_with_rows;
  for (int first = 0, end = 0; first < count_of(plan.samples); first = end) {
    const int segment = plan.samples[first].segment;
    while (end < count_of(plan.samples) && plan.samples[end].segment == segment) ++end;
    if (segment == kNoSegment) continue;
    const AdapterSummary& summary = summaries[segment];
    const LoraTile run{first, end - first, plan.segments[segment].first_page, summary.adapter,
                       summary.max_rank};
    if (run.max_rank != 0) head_runs.push_back(run);
    if (summary.replaces_rows) runs_with_rows.push_back(run);
  }

  list_updates(plan, with_tiles, capacity, tables);
  TileLister lister(tables, capacity);
  tables.shape.adapters = !plan.segments.empty();
  tables.shape.waves = lister.add_low_rank(runs, kShrink, kExpand);
  tables.shape.head_waves = lister.add_low_rank(head_runs, kHeadShrink, kHeadExpand);
  tables.shape.head_rows = !runs_with_rows.empty();
  lister.add_head_rows(runs_with_rows);
}

bool has_added_tokens(const StepPlan& plan, const Capacity& capacity) {
  return std::ranges::any_of(plan.samples, [&](const SampleRow& row) {
    const int packed = row.segment == kNoSegment ? 0 : plan.segments[row.segment].directory->vocab;
    return std::max(row.vocab, packed) > capacity.base_logits;
  });
}

void add_work(StepTables& tables, int slice, int tile, int chunk, bool valid = true) {
  tables.work_slice.push_back(slice);
  tables.work_tile.push_back(tile);
  tables.work_chunk.push_back(chunk);
  tables.work_valid.push_back(valid ? 1 : 0);
}

// The slices as attention sees them. Each token of a slice with a draft becomes a decode, so that such steps
// replay graphs too.
std::vector<SequenceSlice> attended_slices(const StepPlan& plan, int group) {
  std::vector<SequenceSlice> slices;
  for (SequenceSlice slice : plan.slices_in(group)) {
    const int count = slice.draft_count > 0 ? std::exchange(slice.token_count, 1) : 1;
    for (int i = 0; i < count; ++i, ++slice.first_token, ++slice.first_position) slices.push_back(slice);
  }
  return slices;
}

// Only slices of one token are split. A windowed layer then just finds its later chunks empty, so that
// one list serves layers of any window.
// Returns the most chunks that a step of this shape has.
int split_keys(const std::vector<SequenceSlice>& slices, int kv_heads, int multiprocessors,
               StepTables& tables) {
  StepShape& shape = tables.shape;
  // Two blocks fill a multiprocessor.
  const int extra_chunks = std::clamp(2 * multiprocessors / kv_heads, 4, kMaxExtraChunks);
  int64_t keys = 0;
  int longest = 0;
  for (const SequenceSlice& slice : slices) {
    if (slice.token_count != 1) continue;
    keys += kv_length(slice);
    longest = std::max(longest, kv_length(slice));
  }
  tables.chunk_tokens = round_up(static_cast<int>(keys / extra_chunks) + 1, kKeyChunkUnit);
  shape.split_keys = longest > tables.chunk_tokens;

  tables.first_partial.push_back(0);
  for (int index = 0; index < shape.slices; ++index) {
    const bool decodes = index < count_of(slices) && slices[index].token_count == 1;
    const int chunks = decodes ? ceil_div(kv_length(slices[index]), tables.chunk_tokens) : 0;
    tables.first_partial.push_back(tables.first_partial.back() + chunks);
  }
  return shape.slices + (shape.split_keys ? extra_chunks : 0);
}

// This and list_prefills return how many blocks they added.
int list_decodes(const HeadLayout& layout, int least_chunks, StepTables& tables) {
  const int first = count_of(tables.work_slice);
  const int tiles = ceil_div(layout.heads / layout.kv_heads, kDecodeTileQueries);
  for (int index = 0; index < tables.shape.slices; ++index) {
    const int chunks = tables.first_partial[index + 1] - tables.first_partial[index];
    for (int i = 0; i < tiles * chunks; ++i) add_work(tables, index, i % tiles, i / tiles);
  }
  while (count_of(tables.work_slice) - first < tiles * least_chunks) add_work(tables, 0, 0, 0, false);
  return count_of(tables.work_slice) - first;
}

int list_prefills(const std::vector<SequenceSlice>& slices, const HeadLayout& layout, KvType type,
                  StepTables& tables) {
  const int first = count_of(tables.work_slice);
  for (int index = 0; index < count_of(slices); ++index) {
    const int tokens = slices[index].token_count;
    if (tokens == 1) continue;
    const int tiles =
        ceil_div(tokens * (layout.heads / layout.kv_heads), prefill_tile_queries(layout.padded_size, type));
    // Later tiles see more keys, so they start first.
    for (int tile = tiles - 1; tile >= 0; --tile) add_work(tables, index, tile, 0);
  }
  return count_of(tables.work_slice) - first;
}

void list_pages(const StepPlan& plan, int group, StepTables& tables) {
  const StepShape& shape = tables.shape;
  tables.later_kv_pages.resize(group * shape.rows, kNone);
  for (SequenceSlice slice : attended_slices(plan, group)) {
    for (int i = 0; i < slice.token_count && group > 0; ++i) {
      tables.later_kv_pages[(group - 1) * shape.rows + slice.first_token + i] =
          plan.page_of(slice, (slice.first_position + i) / kPageTokens);
    }
    slice.first_position -= slice.skipped_pages * kPageTokens;
    tables.slices.push_back(slice);
    tables.first_page.push_back(slice.first_page);
  }
  tables.slices.resize((group + 2) * shape.slices);
  tables.first_page.resize((group + 1) * (shape.slices + 1), count_of(plan.pages));
}

void list_attention(const StepPlan& plan, const Capacity& capacity, int multiprocessors, StepTables& tables) {
  StepShape& shape = tables.shape;
  const std::vector<SequenceSlice> slices = attended_slices(plan, 0);
  if (count_of(slices) > capacity.slices) throw std::runtime_error("a step has too many slices");
  const bool only_decodes = slices.size() == plan.tokens.size();
  shape.slices = only_decodes ? shape.rows : count_of(slices);
  tables.slices = plan.slices;
  tables.slices.resize(shape.slices);
  for (const SequenceSlice& slice : slices) tables.first_token.push_back(slice.first_token);
  tables.first_token.resize(shape.slices);
  for (int group = 0; group < plan.cache_groups(); ++group) list_pages(plan, group, tables);

  const int most_chunks = split_keys(slices, capacity.layout.kv_heads, multiprocessors, tables);
  const int least_chunks = only_decodes ? most_chunks : 0;  // a recorded grid must suit later steps too
  shape.decode_blocks = list_decodes(capacity.layout, least_chunks, tables);
  shape.prefill_blocks = list_prefills(slices, capacity.layout, capacity.kv_type, tables);
  if (capacity.global_layout.kv_heads == 0) return;
  shape.global_decode_blocks = list_decodes(capacity.global_layout, least_chunks, tables);
  shape.global_prefill_blocks = list_prefills(slices, capacity.global_layout, capacity.kv_type, tables);
}

}  // namespace

StepTables::StepTables(const StepPlan& plan, const Capacity& capacity, int multiprocessors)
    : most_update_bytes(capacity.update_bytes) {
  shape.rows = padded_rows(count_of(plan.tokens));
  shape.sample_rows = padded_rows(count_of(plan.samples));
  if (shape.rows == 0 || shape.rows > capacity.rows ||
      count_of(plan.samples) + count_of(plan.pooled) > capacity.sample_rows) {
    throw std::runtime_error("a step is empty or exceeds the back end's limits");
  }
  shape.masked = plan.awaits_masks();
  list_tokens(plan, *this);
  list_outputs(plan, capacity, *this);
  list_attention(plan, capacity, multiprocessors, *this);
  list_adapters(plan, capacity, *this);
  shape.logit_stride = has_added_tokens(plan, capacity) ? capacity.most_logits : capacity.base_logits;
}

}  // namespace troupe::kernels::cuda
