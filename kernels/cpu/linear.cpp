#include "kernels/cpu/linear.h"

#include <algorithm>

namespace troupe::kernels::cpu {
namespace {

constexpr int kRoundedRows = 8;
constexpr int kUpdateRows = 64;
constexpr int kPieceOutputs = 768;
constexpr int kPieceReplacedRows = 256;
// Reading a weight from memory takes about as long as using it for this many rows.
constexpr int kReadCost = 4;

// How a product is cut into tasks. Each takes a panel of strips, which it reads from memory once. Rows are
// cut too only where there are too few strips to keep the threads evenly busy.
struct Tiling {
  Tiling(size_t strips, int rows, size_t wanted) {
    constexpr int kFewRows = 32;  // they stay in a core's cache, so strips gain nothing by sharing them
    panel_strips = rows <= kFewRows ? 1 : std::clamp<size_t>(strips / wanted, 1, kPanelStrips);
    block_rows = round_up(divide_up(rows, divide_up(wanted, divide_up(strips, panel_strips))), kFewRows);
  }

  size_t panel_strips;
  int block_rows;
};

// Rows [first, first + kTileRanks) of an array at down_index.
const Bf16* read_down_rows(const PackView& pack, TileIndex array, size_t first, size_t inputs) {
  thread_local std::vector<std::byte> spare;
  return pack.read<Bf16>(array, first * inputs, kTileRanks * inputs, spare);
}

}  // namespace

void LinearRunner::run(const Step& step, const Linear& linear, std::span<const AdapterRows> adapters, Rows in,
                       Rows out) {
  run_experts(step, linear, std::array{ExpertRows{0, in.count}}, adapters, {}, in, out);
}

void LinearRunner::run_experts(const Step& step, const Linear& linear, std::span<const ExpertRows> experts,
                               std::span<const AdapterRows> adapters, std::span<const int> sources, Rows in,
                               Rows out) {
  const Operands operands = begin(step, linear, in, sources);
  for (const AdapterRows& adapter : adapters) {
    for (const LinearPart& part : linear.parts) {
      add_updates(adapter, part.site, part.outputs, operands, out.from_column(part.first_output));
    }
  }
  const StripMatrix& weight = strips_of(linear.weight);
  multiply_and_shrink(step, linear, experts,
                      weight.has_own_operands() ? own_operands(step, weight, experts, sources, in) : operands,
                      out);
  expand(step);
}

void LinearRunner::run_head(const Step& step, const Linear& head, std::span<const AdapterRows> adapters,
                            Rows in, Rows out) {
  const Operands operands = begin(step, head, in);
  for (const AdapterRows& adapter : adapters) {
    add_updates(adapter, head.parts[0].site, adapter.pack->vocab(), operands, out);
  }
  multiply_and_shrink(step, head, std::array{ExpertRows{0, in.count}}, operands, out);
  replace_rows(step, head);
  expand(step);
}

Operands LinearRunner::begin(const Step& step, const Linear& linear, Rows in, std::span<const int> sources) {
  updates_.clear();
  shrinks_.clear();
  replacements_.clear();
  expansions_.clear();
  shrunk_size_ = 0;
  expansion_work_ = 0;

  const int inputs = strips_of(linear.weight).inputs();
  const bool rounds = step.simd.operand_bytes != sizeof(float);
  if (!rounds && sources.empty()) return step.simd.operands(in, inputs, nullptr, 0);
  const int rows = sources.empty() ? in.count : static_cast<int>(sources.size());
  const size_t stride = rounds ? rounded_stride_bytes(inputs) : RowBuffer::stride_for(inputs) * sizeof(float);
  std::byte* rounded = rounded_.room<std::byte>(rows * stride);
  step.threads.run(divide_up(rows, kRoundedRows), size_t{kReadCost} * rows * inputs, [&](size_t task) {
    for (int row = task * kRoundedRows; row < std::min<int>(rows, (task + 1) * kRoundedRows); ++row) {
      const Rows source = in.slice(sources.empty() ? row : sources[row], 1);
      if (rounds) {
        step.simd.operands(source, inputs, rounded + row * stride, stride);
      } else {
        std::copy_n(source.data, inputs, reinterpret_cast<float*>(rounded + row * stride));
      }
    }
  });
  return {rounded, stride, rows};
}

Operands LinearRunner::own_operands(const Step& step, const StripMatrix& weight,
                                    std::span<const ExpertRows> experts, std::span<const int> sources,
                                    Rows in) {
  const int rows = experts.back().first + experts.back().count;
  const size_t stride = weight.operand_stride_bytes();
  std::byte* made = own_operands_.room<std::byte>(rows * stride);
  step.threads.run(
      divide_up(rows, kRoundedRows), size_t{4 * kReadCost} * rows * weight.inputs(), [&](size_t task) {
        for (int row = task * kRoundedRows; row < std::min<int>(rows, (task + 1) * kRoundedRows); ++row) {
          const int expert =
              std::prev(std::ranges::upper_bound(experts, row, {}, &ExpertRows::first))->expert;
          weight.make_operand(in[sources.empty() ? row : sources[row]], expert, made + row * stride);
        }
      });
  return {made, stride, rows};
}

void LinearRunner::add_updates(const AdapterRows& adapter, int site, int outputs, Operands in, Rows out) {
  const SiteChange& change = adapter.pack->site(site);
  const bool expands = change.rank || change.gain || change.shift;
  if (!expands && !change.row_count) return;
  for (int done = 0; done < adapter.count; done += kUpdateRows) {
    const int first = adapter.first + done;
    const int rows = std::min(kUpdateRows, adapter.count - done);
    const auto cut = [update = static_cast<int>(updates_.size())](std::vector<Piece>& pieces, int all,
                                                                  int each) {
      for (int start = 0; start < all; start += each) pieces.push_back({update, start});
    };
    Update update{adapter.pack,
                  &change,
                  change.down + adapter.expert * change.down_step,
                  change.up + adapter.expert * change.up_step,
                  outputs,
                  in.slice(first, rows),
                  out.slice(first, rows),
                  shrunk_size_};
    // An expert's gate and up often share one `down`, and then shrink only once. Each part adds as many
    // updates, so `twin` is the previous part's update for the same rows.
    const auto twin = std::ssize(updates_) - static_cast<int>(divide_up(adapter.count, kUpdateRows));
    if (change.rank && twin >= 0 && updates_[twin].shrinks_as(update)) {
      update.shrunk = updates_[twin].shrunk;
    } else {
      cut(shrinks_, change.rank, kTileRanks);
      shrunk_size_ += rows * change.rank;
    }
    cut(replacements_, change.row_count, kPieceReplacedRows);
    cut(expansions_, expands ? outputs : 0, kPieceOutputs);
    updates_.push_back(update);
    expansion_work_ += size_t{change.rank + 2} * outputs * (rows + kReadCost);
  }
}

Rows LinearRunner::shrunk(const Update& update) {
  return {shrunk_.data() + update.shrunk, update.change->rank, update.in.count};
}

void LinearRunner::multiply_and_shrink(const Step& step, const Linear& linear,
                                       std::span<const ExpertRows> experts, Operands in, Rows out) {
  if (shrunk_.size() < shrunk_size_) shrunk_.resize(shrunk_size_);
  const StripMatrix& weight = strips_of(linear.weight);
  const int inputs = weight.inputs();
  const size_t strips = divide_up(linear.parts.back().first_output + linear.parts.back().outputs, kStrip);
  panels_.clear();
  for (const auto& [first, count, expert] : experts) {
    const Tiling tiling(strips, count, divide_up(kTasksPerThread * step.threads.size(), experts.size()));
    for (size_t strip = 0; strip < strips; strip += tiling.panel_strips) {
      for (int row = 0; row < count; row += tiling.block_rows) {
        panels_.push_back(
            {expert * strips + strip, static_cast<int>(std::min(tiling.panel_strips, strips - strip)),
             static_cast<int>(strip * kStrip), first + row, std::min(tiling.block_rows, count - row)});
      }
    }
  }
  const size_t tasks = panels_.size();
  const size_t work =
      (strips * kStrip * (in.count + kReadCost * experts.size()) + shrunk_size_ * kReadCost) * inputs;
  step.threads.run(tasks, work, [&](size_t task) {
    const Panel& panel = panels_[task];
    weight.multiply(panel.strip, panel.strips, in.slice(panel.row, panel.rows), floats(linear.bias),
                    out.slice(panel.row, panel.rows).from_column(panel.column));

    // Each task takes its share of the shrinks, which then need no job of their own.
    for (size_t i = shrinks_.size() * task / tasks; i < shrinks_.size() * (task + 1) / tasks; ++i) {
      const auto [index, rank] = shrinks_[i];
      const Update& update = updates_[index];
      step.simd.shrink(update.in, inputs, read_down_rows(*update.pack, update.down, rank, inputs),
                       update.change->scale, shrunk(update).from_column(rank));
    }
  });
}

void LinearRunner::replace_rows(const Step& step, const Linear& head) {
  const StripMatrix& weight = strips_of(head.weight);
  const float* bias = floats(head.bias);
  const int inputs = weight.inputs();
  const size_t work = replacements_.size() * kPieceReplacedRows * inputs * kReadCost;

  step.threads.run(replacements_.size(), work, [&](size_t task) {
    const auto [index, begin] = replacements_[task];
    const Update& update = updates_[index];
    const SiteChange& change = *update.change;
    const int end = std::min<int>(begin + kPieceReplacedRows, change.row_count);
    float sums[kUpdateRows][kTileRanks];
    for (int first = begin; first < end; first += kTileRanks) {
      step.simd.shrink(update.in, inputs, read_down_rows(*update.pack, change.rows, first, inputs), 1,
                       {sums[0], kTileRanks, update.in.count});
      for (int i = 0; i < std::min(kTileRanks, end - first); ++i) {
        const auto id = update.pack->element<int32_t>(change.row_ids, first + i);
        const float offset = bias && id < weight.outputs() ? bias[id] : 0;
        for (int row = 0; row < update.in.count; ++row) update.out[row][id] = sums[row][i] + offset;
      }
    }
  });
}

void LinearRunner::expand(const Step& step) {
  step.threads.run(expansions_.size(), expansion_work_, [&](size_t task) {
    thread_local std::vector<std::byte> spare, second_spare;
    const auto [index, first] = expansions_[task];
    const Update& update = updates_[index];
    const SiteChange& change = *update.change;
    const size_t rank = change.rank;
    const int width = round_up(std::min(kPieceOutputs, update.outputs - first), kStrip);
    const Rows out = update.out.from_column(first);

    if (rank) {
      const Bf16* up = update.pack->read<Bf16>(update.up, first * rank, width * rank, spare);
      add_low_rank(step.simd, shrunk(update), rank, up, width, out);
    }
    if (!change.gain && !change.shift) return;
    const float* gain = change.gain ? update.pack->read<float>(change.gain, first, width, spare) : nullptr;
    const float* shift =
        change.shift ? update.pack->read<float>(change.shift, first, width, second_spare) : nullptr;
    for (int row = 0; row < out.count; ++row) step.simd.scale_and_shift(out[row], width, gain, shift);
  });
}

}  // namespace troupe::kernels::cpu
