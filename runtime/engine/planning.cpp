#include "runtime/engine/planning.h"

#include "runtime/request/token_rules.h"

namespace troupe {
namespace {

const AdapterEntry* adapter_of(const Work& work) { return work.sequence->adapter_at(work.first_position); }

void add_segment(kernels::StepPlan& plan, const AdapterEntry& adapter, const Pool& pool) {
  const std::vector<PageId>& pages = pool.pages_of(adapter.content);
  plan.segments.push_back({.first_token = static_cast<int>(plan.tokens.size()),
                           .first_page = static_cast<int>(plan.pages.size()),
                           .page_count = static_cast<int>(pages.size()),
                           .directory = &adapter.directory});
  plan.pages.insert(plan.pages.end(), pages.begin(), pages.end());
}

kernels::SequenceSlice slice_in(kernels::StepPlan& plan, const Work& work, int first_token, int group) {
  const Sequence& sequence = *work.sequence;
  const PageTable& table = sequence.tables[group];
  // Earlier pages may be given up while this step is in flight.
  const int first = sequence.layout.first_page(group, work.first_position);
  const int count = pages_for(work.first_position + work.tokens + work.draft.size()) - first;
  const auto pages = std::span(table.pages).subspan(first - table.skipped, count);
  plan.pages.insert(plan.pages.end(), pages.begin(), pages.end());
  return {.first_token = first_token,
          .token_count = work.tokens + work.draft.size(),
          .first_position = work.first_position,
          .first_page = static_cast<int>(plan.pages.size()) - count,
          .page_count = count,
          .long_rope = sequence.long_rope,
          .skipped_pages = first,
          .draft_count = work.draft.size()};
}

void add_state(kernels::StepPlan& plan, Work& work) {
  Sequence& sequence = *work.sequence;
  const auto list = [&](const std::vector<PageId>& pages) {
    plan.pages.insert(plan.pages.end(), pages.begin(), pages.end());
    return static_cast<int>(plan.pages.size() - pages.size());
  };
  kernels::SequenceSlice& slice = plan.slices.back();
  slice.first_source_page = slice.first_state_page = list(sequence.state_pages.pages);
  if (sequence.spare_state.empty() ||
      !(sequence.must_move_state() || sequence.wants_snapshot(work.first_position)))
    return;
  slice.first_state_page = list(sequence.spare_state);
  work.left_state = std::exchange(sequence.state_pages, {std::exchange(sequence.spare_state, {})});
}

void add_slice(kernels::StepPlan& plan, const Work& work) {
  const Sequence& sequence = *work.sequence;
  const int end = work.first_position + work.tokens;
  plan.slices.push_back(slice_in(plan, work, static_cast<int>(plan.tokens.size()), 0));
  for (int position = work.first_position; position < end; ++position) {
    plan.tokens.push_back(position < sequence.known() ? sequence.request.tokens[position]
                                                      : kernels::pending_token(*sequence.pending_row));
  }
  plan.tokens.insert(plan.tokens.end(), work.draft.tokens.begin(), work.draft.tokens.end());
}

// The row's input is the last of `drafted`, if there are any.
void set_choice(kernels::StepPlan& plan, const Sequence& sequence, std::span<const TokenId> drafted,
                kernels::SampleRow& row) {
  // Dividing by less would overflow, and would choose the same token.
  constexpr float kGreedyBelow = 1e-5F;
  row.sampling = sequence.request.sampling;
  if (row.sampling.temperature < kGreedyBelow) row.sampling.temperature = 0;
  row.first_adjustment = static_cast<int>(plan.adjustments.size());
  sequence.history.append_adjustments(drafted, plan.adjustments);
  row.adjustment_count = static_cast<int>(plan.adjustments.size()) - row.first_adjustment;
  row.processed = sequence.request.processed_logprobs;
  row.count_input = sequence.pending_row && sequence.history.penalised();
}

// This and add_samples work on the slice that was last added to the plan.
void add_pooled_row(kernels::StepPlan& plan, Work& work) {
  const Sequence& sequence = *work.sequence;
  if (work.first_position + work.tokens < sequence.known()) return;
  const AdapterEntry* adapter = adapter_of(work);
  work.first_sample = static_cast<int>(plan.pooled.size());
  work.samples = 1;
  plan.pooled.push_back(
      {.token = static_cast<int>(plan.tokens.size()) - 1,
       .segment = adapter != nullptr ? static_cast<int>(plan.segments.size()) - 1 : kernels::kNoSegment,
       .labels = adapter != nullptr && sequence.request.output == Output::scores ? adapter->labels() : 0});
}

void add_samples(kernels::StepPlan& plan, Work& work, int base_vocab, int& mask_words) {
  Sequence& sequence = *work.sequence;
  const AdapterEntry* adapter = adapter_of(work);
  const int next_new = sequence.length();
  work.first_sample = static_cast<int>(plan.samples.size());
  work.vocab = adapter != nullptr ? adapter->directory.vocab : base_vocab;
  for (int i = 0; i < plan.slices.back().token_count; ++i) {
    const int position = work.first_position + i + 1;
    if (position < next_new && !sequence.scores(position)) continue;
    kernels::SampleRow row{
        .token = plan.slices.back().first_token + i,
        .segment = adapter != nullptr ? static_cast<int>(plan.segments.size()) - 1 : kernels::kNoSegment,
        .vocab = work.vocab,
        .position = position,
        .top_logprobs = sequence.request.top_logprobs};
    if (position >= next_new) {
      set_choice(plan, sequence, std::span(work.draft.tokens).first(position - next_new), row);
      if (rules_apply_at(sequence.request, position)) {
        ++work.masked_rows;
        row.first_mask_word = std::exchange(mask_words, mask_words + kernels::mask_words(row.vocab));
      }
    } else {
      row.forced = sequence.request.tokens[position];
    }
    plan.samples.push_back(row);
  }
  work.samples = static_cast<int>(plan.samples.size()) - work.first_sample;
  if (work.first_position + work.tokens == next_new)
    sequence.pending_row = static_cast<int>(plan.samples.size()) - 1;
}

}  // namespace

Work take_work(Sequence& sequence, kernels::StepLimits& budget) {
  Work work{.sequence = &sequence, .first_position = sequence.launched};
  int most = std::min(sequence.uncomputed(), budget.tokens);
  // A slice has one adapter, so it ends where aLoRA begins.
  if (sequence.launched < sequence.adapter_start)
    most = std::min(most, sequence.adapter_start - sequence.launched);
  if (sequence.layout.state_pages > 0) {
    // A snapshot can be taken only between two slices, so a slice ends where one is wanted. A guided request
    // also needs the state before its last token, in case a late mask takes that token back.
    const int last_token = sequence.request.guide && !sequence.looks_ahead ? sequence.length() - 1 : 0;
    for (const int stop : {sequence.branch_point, sequence.turn_point, last_token}) {
      if (sequence.launched < stop) most = std::min(most, stop - sequence.launched);
    }
  }
  if (sequence.mask_is_late) most = 0;
  for (; work.tokens < most; ++work.tokens) {
    const int next = sequence.launched + work.tokens + 1;
    if (next != sequence.length() && !sequence.scores(next)) continue;
    if (budget.samples == 0) break;
    --budget.samples;
  }
  budget.tokens -= work.tokens;
  return work;
}

kernels::StepPlan make_plan(std::vector<Work>& work, const Pool& pool, int base_vocab) {
  std::ranges::stable_sort(
      work, {}, [](const Work& part) { return adapter_of(part) != nullptr ? adapter_of(part)->serial : 0; });
  kernels::StepPlan plan;
  const AdapterEntry* current = nullptr;
  int mask_words = 0;
  for (Work& part : work) {
    if (adapter_of(part) != current) {
      current = adapter_of(part);
      add_segment(plan, *current, pool);
    }
    if (current != nullptr) plan.segments.back().token_count += part.tokens + part.draft.size();
    add_slice(plan, part);
    add_state(plan, part);
    if (part.sequence->pools()) {
      add_pooled_row(plan, part);
    } else {
      add_samples(plan, part, base_vocab, mask_words);
    }
    part.sequence->launched += part.tokens;
    part.sequence->verifying = part.draft.size() > 0;
    ++part.sequence->steps_in_flight;
  }
  for (Work& part : work) {
    if (part.sequence->pools()) part.first_sample += static_cast<int>(plan.samples.size());
  }
  for (int group = 1; group < work.front().sequence->layout.groups(); ++group) {
    for (size_t i = 0; i < work.size(); ++i)
      plan.later_slices.push_back(slice_in(plan, work[i], plan.slices[i].first_token, group));
  }
  return plan;
}

std::vector<kernels::MaskWord> masks_for(std::vector<Work>& work,
                                         std::chrono::steady_clock::time_point deadline) {
  std::vector<kernels::MaskWord> masks;
  for (Work& part : work) {
    if (part.masked_rows == 0) continue;
    const size_t first = masks.size();
    const size_t words = kernels::mask_words(part.vocab);
    masks.resize(first + part.masked_rows * words, ~0U);
    Sequence& sequence = *part.sequence;
    if (sequence.state == Sequence::State::ended) continue;
    if (sequence.request.guide && !sequence.request.guide->wait(deadline)) {
      sequence.mask_is_late = true;
      sequence.pending_row.reset();
      --sequence.launched;
      --part.tokens;
      --part.samples;
      std::swap(sequence.state_pages, part.left_state);
      continue;
    }
    int row = 0;
    try {
      for (; row < part.masked_rows; ++row) {
        apply_rules(sequence.request, std::span(part.draft.tokens).first(row), part.vocab,
                    std::span(masks).subspan(first + row * words, words));
      }
    } catch (const Error& error) {
      // A dead end within a draft only cuts the draft short, since the answer may never get there.
      if (row == 0) sequence.dead_end = error;
      if (row > 0) part.samples = row;
    }
  }
  return masks;
}

}  // namespace troupe
