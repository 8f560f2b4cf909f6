#include "kernels/cpu/attention.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/token_ops.h"

namespace troupe::kernels::cpu {
namespace {

const Norm kNoNorm;

bool same_angles(const Rope& a, const Rope& b) {
  const auto same = [&](const std::shared_ptr<const Vector>& x, const std::shared_ptr<const Vector>& y) {
    return std::equal(floats(x), floats(x) + a.size / 2, floats(y));
  };
  return a.size == b.size && a.scale == b.scale && same(a.frequencies, b.frequencies) &&
         same(a.long_frequencies, b.long_frequencies);
}

int spans_of(const SequenceSlice& slice) {
  return divide_up(slice.first_position + slice.token_count, kSpanKeys);
}

// A row with a total weight of zero is left out when spans are merged.
void mark_unseen(Rows gathered, int head_size) {
  for (int row = 0; row < gathered.count; ++row) gathered[row][total_weight_at(head_size)] = 0;
}

}  // namespace

AttentionRunner::AttentionRunner(const Step& step, const ModelShape& shape, KvType kv_type, Scratch& scratch)
    : step_(step), shape_(shape), kv_type_(kv_type), sharing_(shape.heads / shape.kv_heads) {
  for (const SequenceSlice& slice : step.plan.slices) plan_slice(slice);
  gathered_ = scratch.room<float>(split_rows_ * gathered_stride(shape.head_size));
}

void AttentionRunner::plan_slice(const SequenceSlice& slice) {
  for (int done = 0; done < slice.token_count; done += page_runs_.back().tokens) {
    const int left_in_page = kPageTokens - (slice.first_position + done) % kPageTokens;
    page_runs_.push_back({slice.first_token + done, std::min(left_in_page, slice.token_count - done)});
  }
  const int queries = slice.token_count * sharing_;
  const int spans = spans_of(slice);
  // With enough slices every thread has work anyway, and the spans' results would take much memory.
  const bool few_tasks = step_.plan.slices.size() * shape_.kv_heads <= kTasksPerThread * step_.threads.size();
  const bool splits = queries <= kMaxQueries && spans > 1 && step_.threads.size() > 1 && few_tasks;
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    if (splits) {
      for (int span = 0; span < spans; ++span)
        span_tasks_.push_back({static_cast<int>(split_groups_.size()), span});
      split_groups_.push_back({{&slice, kv_head, 0, queries}, spans, split_rows_});
      split_rows_ += spans * queries;
      continue;
    }
    for (int first = 0; first < queries; first += kMaxQueries) {
      whole_groups_.push_back({&slice, kv_head, first, std::min(kMaxQueries, queries - first)});
    }
  }
  work_ += size_t{4} * slice.token_count * (slice.first_position + slice.token_count) * shape_.heads *
           shape_.head_size;
}

void AttentionRunner::run(const Attention& attention, Rows projected, Rows out) {
  const int query_width = shape_.heads * shape_.head_size;
  const Rows qkv = projected.from_column(attention.gated ? query_width : 0);
  write_keys_and_values(attention, qkv);
  step_.threads.run(span_tasks_.size() + whole_groups_.size(), work_, [&](size_t task) {
    if (task < span_tasks_.size()) return attend_split(attention, span_tasks_[task], qkv);
    attend_group(attention, whole_groups_[task - span_tasks_.size()], qkv, out);
  });
  step_.threads.run(split_groups_.size(), split_rows_ * shape_.head_size * 16,
                    [&](size_t task) { merge_split(attention, split_groups_[task], out); });
  if (!attention.gated) return;
  for_each_token(step_, query_width * 32,
                 [&](size_t i) { step_.simd.apply_gates(projected[i], query_width, out[i]); });
}

const float* AttentionRunner::rotations(const Rope& rope) {
  for (const Rotations& known : rotations_) {
    if (same_angles(known.rope, rope)) return known.values.data();
  }
  rotations_.push_back({rope, std::vector<float>(step_.tokens.size() * rope.size)});
  float* values = rotations_.back().values.data();
  const int half = rope.size / 2;
  for_each_token(step_, half * 400, [&](size_t index) {
    const StepToken& token = step_.tokens[index];
    const float* frequencies = floats(token.slice->long_rope ? rope.long_frequencies : rope.frequencies);
    for (int i = 0; i < half; ++i) {
      const float angle = token.position * frequencies[i];  // rounded to fp32, as in transformers
      values[index * rope.size + i] = std::cos(angle) * rope.scale;
      values[index * rope.size + half + i] = std::sin(angle) * rope.scale;
    }
  });
  return values;
}

// `index` counts the sequence's pages.
std::byte* AttentionRunner::block(const Attention& attention, const SequenceSlice& slice, int index,
                                  int kv_head) const {
  const StepPlan& plan = step_.plan;
  const PageId page = plan.page_of(plan.slices_in(attention.cache_group)[&slice - plan.slices.data()], index);
  // A page's size is often a power of two. If a head had the same place in each, all its blocks would
  // compete for a few sets of the caches.
  const size_t place =
      (attention.layer * shape_.kv_heads + kv_head + page) % (shape_.layers_in_page() * shape_.kv_heads);
  return step_.pool.page(page) + place * kv_block_elements(shape_.head_size) * element_bytes(kv_type_);
}

float AttentionRunner::kv_scale(const Attention& attention, int kv_head, bool values) const {
  if (kv_type_ != KvType::fp8 || !attention.kv_scales) return 1;
  return floats(attention.kv_scales)[(values ? shape_.kv_heads : 0) + kv_head];
}

void AttentionRunner::store(const Attention& attention, const StepToken& token, int kv_head, float* key,
                            const float* value) const {
  const int size = shape_.head_size;
  const int place = token.position % kPageTokens;
  std::byte* to = block(attention, *token.slice, token.position / kPageTokens, kv_head);
  if (kv_type_ == KvType::bf16)
    return step_.simd.store_kv(key, value, size, place, reinterpret_cast<Bf16*>(to));
  float scaled_value[kMaxHeadSize];
  step_.simd.scale(key, size, 1 / kv_scale(attention, kv_head, false), key);
  step_.simd.scale(value, size, 1 / kv_scale(attention, kv_head, true), scaled_value);
  step_.simd.store_fp8_kv(key, scaled_value, size, place, reinterpret_cast<uint8_t*>(to));
}

void AttentionRunner::write_keys_and_values(const Attention& attention, Rows qkv) {
  const int size = shape_.head_size;
  const int rope_size = attention.rope ? attention.rope->size : 0;
  const float* angles = attention.rope ? rotations(*attention.rope) : nullptr;

  const int own_kv_heads = attention.kv_source == KvSource::earlier_layer ? 0 : shape_.kv_heads;
  const int value_offset = attention.kv_source == KvSource::projections ? shape_.kv_heads * size : 0;

  const auto write_token = [&](size_t index) {
    const StepToken& token = step_.tokens[index];
    const auto norm_and_rotate = [&](const std::optional<Norm>& norm, float* head) {
      if (norm && !attention.joint_norms) apply_norm(step_.simd, *norm, token.pack, head, size, head);
      if (!angles) return;
      const float* cosines = angles + index * rope_size;
      step_.simd.rotate(head, rope_size / 2, cosines, cosines + rope_size / 2);
    };
    for (int head = 0; head < shape_.heads; ++head)
      norm_and_rotate(attention.query_norm, qkv[index] + head * size);
    if (attention.rope && attention.rope->query_growth != 0) {
      const int periods = token.position / attention.rope->growth_period;
      const float gain = 1 + attention.rope->query_growth * std::log1p(static_cast<float>(periods));
      step_.simd.scale(qkv[index], shape_.heads * size, gain, qkv[index]);
    }
    for (int kv_head = 0; kv_head < own_kv_heads; ++kv_head) {
      float* key = qkv[index] + (shape_.heads + kv_head) * size;
      const float* value = key + value_offset;
      float normed_value[kMaxHeadSize];
      if (attention.value_norm || value == key) {
        apply_norm(step_.simd, attention.value_norm ? *attention.value_norm : kNoNorm, token.pack, value,
                   size, normed_value);
        value = normed_value;
      }
      norm_and_rotate(attention.key_norm, key);
      store(attention, token, kv_head, key, value);
    }
  };
  const size_t work = step_.tokens.size() * (shape_.heads * 8 + shape_.kv_heads * 64) * size;
  step_.threads.run(page_runs_.size(), work, [&](size_t task) {
    for (int i = 0; i < page_runs_[task].tokens; ++i) write_token(page_runs_[task].first_token + i);
  });
}

int AttentionRunner::token_of(const Group& group, int query) const {
  return group.slice->first_token + (group.first_query + query) / sharing_;
}

int AttentionRunner::head_index(const Group& group, int query) const {
  return group.kv_head * sharing_ + (group.first_query + query) % sharing_;
}

float* AttentionRunner::head_of(const Group& group, int query, Rows rows) const {
  return rows[token_of(group, query)] + head_index(group, query) * shape_.head_size;
}

Operands AttentionRunner::scaled_queries(const Attention& attention, const Group& group, Rows qkv) const {
  thread_local Scratch scratch;
  const size_t stride = RowBuffer::stride_for(shape_.head_size);
  const Rows scaled{scratch.room<float>(kMaxQueries * stride), stride, group.queries};
  const float scale = attention.scale * kv_scale(attention, group.kv_head, false);
  for (int query = 0; query < group.queries; ++query) {
    step_.simd.scale(head_of(group, query, qkv), shape_.head_size, scale, scaled[query]);
  }
  return step_.simd.operands(scaled, shape_.head_size, reinterpret_cast<std::byte*>(scaled.data),
                             stride * sizeof(float));
}

bool AttentionRunner::attend_span(const Attention& attention, const Group& group, Operands queries, int span,
                                  Rows gathered) const {
  const auto seen_by = [&](int query) -> SpanQueries::Seen {
    const int end = step_.tokens[token_of(group, query)].position + 1;
    const int begin = attention.window ? end - attention.window : 0;
    return {std::max(begin - span * kSpanKeys, 0), std::min(end - span * kSpanKeys, kSpanKeys)};
  };
  // Neither bound falls from one query to the next.
  const int begin = seen_by(0).begin;
  const int end = seen_by(group.queries - 1).end;
  if (begin >= end) return false;

  const int first_page = begin / kPageTokens;
  const size_t pages = divide_up(end, kPageTokens) - first_page;
  std::array<const Bf16*, kSpanPages> blocks;
  const size_t elements = kv_block_elements(shape_.head_size);
  thread_local Scratch scratch;
  Bf16* widened = kv_type_ == KvType::fp8 ? scratch.room<Bf16>(kSpanPages * elements) : nullptr;
  for (size_t page = 0; page < pages; ++page) {
    const std::byte* stored = block(attention, *group.slice,
                                    span * kSpanPages + first_page + static_cast<int>(page), group.kv_head);
    if (widened)
      step_.simd.widen_kv(reinterpret_cast<const uint8_t*>(stored), shape_.head_size,
                          widened + page * elements);
    blocks[page] = widened ? widened + page * elements : reinterpret_cast<const Bf16*>(stored);
  }

  SpanQueries work{.queries = queries,
                   .blocks = {blocks.data(), pages},
                   .head_size = shape_.head_size,
                   .soft_cap = attention.soft_cap};
  for (int query = 0; query < group.queries; ++query) {
    const SpanQueries::Seen seen = seen_by(query);
    work.seen[query] = {seen.begin - first_page * kPageTokens, seen.end - first_page * kPageTokens};
  }
  step_.simd.attend_span(work, gathered);
  return true;
}

void AttentionRunner::attend_group(const Attention& attention, const Group& group, Rows qkv, Rows out) const {
  thread_local Scratch scratch;
  const size_t stride = gathered_stride(shape_.head_size);
  const Rows so_far{scratch.room<float>(2 * stride * kMaxQueries), stride, group.queries};
  const Rows latest = so_far.slice(kMaxQueries, group.queries);
  const Operands queries = scaled_queries(attention, group, qkv);
  bool begun = false;
  for (int span = 0; span < spans_of(*group.slice); ++span) {
    if (!attend_span(attention, group, queries, span, begun ? latest : so_far)) continue;
    if (begun) merge(latest, so_far);
    begun = true;
  }
  write_results(attention, group, so_far, out);
}

void AttentionRunner::attend_split(const Attention& attention, const SpanTask& task, Rows qkv) const {
  const SplitGroup& split = split_groups_[task.split_group];
  const Rows gathered = rows_for(split, task.span);
  if (!attend_span(attention, split.group, scaled_queries(attention, split.group, qkv), task.span,
                   gathered)) {
    mark_unseen(gathered, shape_.head_size);
  }
}

void AttentionRunner::merge_split(const Attention& attention, const SplitGroup& split, Rows out) const {
  const Rows so_far = rows_for(split, 0);
  for (int span = 1; span < split.spans; ++span) merge(rows_for(split, span), so_far);
  write_results(attention, split.group, so_far, out);
}

void AttentionRunner::merge(Rows later, Rows earlier) const {
  for (int row = 0; row < later.count; ++row)
    step_.simd.merge_spans(later[row], shape_.head_size, earlier[row]);
}

void AttentionRunner::write_results(const Attention& attention, const Group& group, Rows gathered,
                                    Rows out) const {
  for (int query = 0; query < group.queries; ++query) {
    float total = gathered[query][total_weight_at(shape_.head_size)];
    if (attention.sinks) {
      total += std::exp(floats(attention.sinks)[head_index(group, query)] -
                        gathered[query][largest_score_at(shape_.head_size)]);
    }
    step_.simd.scale(gathered[query], shape_.head_size, kv_scale(attention, group.kv_head, true) / total,
                     head_of(group, query, out));
  }
}

Rows AttentionRunner::rows_for(const SplitGroup& split, int span) const {
  return Rows{gathered_, gathered_stride(shape_.head_size)}.slice(
      split.first_row + span * split.group.queries, split.group.queries);
}

}  // namespace troupe::kernels::cpu
