#include "kernels/cpu/attention.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/token_ops.h"

namespace troupe::kernels::cpu {
namespace {

bool same_angles(const Rope& a, const Rope& b) {
  const auto same = [&](const std::shared_ptr<const Vector>& x, const std::shared_ptr<const Vector>& y) {
    return std::equal(floats(x), floats(x) + a.size / 2, floats(y));
  };
  return a.size == b.size && a.scale == b.scale && same(a.frequencies, b.frequencies) &&
         same(a.long_frequencies, b.long_frequencies);
}

}  // namespace

AttentionRunner::AttentionRunner(const Step& step, const ModelShape& shape) : step_(step), shape_(shape) {
  for (const SequenceSlice& slice : step.plan.slices) {
    const int queries = slice.token_count * (shape.heads / shape.kv_heads);
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      for (int first = 0; first < queries; first += kMaxQueries) tasks_.push_back({&slice, kv_head, first});
    }
    work_ += size_t{4} * slice.token_count * (slice.first_position + slice.token_count) * shape.heads *
             shape.head_size;
  }
}

void AttentionRunner::run(const Attention& attention, Rows qkv, Rows out) {
  write_keys_and_values(attention, qkv);
  step_.threads.run(tasks_.size(), work_, [&](size_t task) { attend(attention, tasks_[task], qkv, out); });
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

Bf16* AttentionRunner::block_in_first_page(int layer, int kv_head) const {
  return reinterpret_cast<Bf16*>(step_.pool.page(0)) +
         (layer * shape_.kv_heads + kv_head) * kv_block_elements(shape_.head_size);
}

void AttentionRunner::write_keys_and_values(const Attention& attention, Rows qkv) {
  const int size = shape_.head_size;
  const int rope_size = attention.rope ? attention.rope->size : 0;
  const float* angles = attention.rope ? rotations(*attention.rope) : nullptr;
  const size_t page_elements = step_.pool.page_bytes() / sizeof(Bf16);

  for_each_token(step_, (shape_.heads * 8 + shape_.kv_heads * 64) * size, [&](size_t index) {
    const StepToken& token = step_.tokens[index];
    for (int head = 0; head < shape_.heads + shape_.kv_heads; ++head) {
      float* values = qkv[index] + head * size;
      const std::optional<Norm>& norm = head < shape_.heads ? attention.query_norm : attention.key_norm;
      if (norm) apply_norm(step_.simd, *norm, token.pack, values, size, values);
      if (angles) {
        const float* cosines = angles + index * rope_size;
        step_.simd.rotate(values, rope_size / 2, cosines, cosines + rope_size / 2);
      }
    }
    const PageId page = step_.plan.pages[token.slice->first_page + token.position / kPageTokens];
    for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      const float* key = qkv[index] + (shape_.heads + kv_head) * size;
      step_.simd.store_kv(key, key + shape_.kv_heads * size, size, token.position % kPageTokens,
                          block_in_first_page(attention.layer, kv_head) + page * page_elements);
    }
  });
}

void AttentionRunner::attend(const Attention& attention, const Task& task, Rows qkv, Rows out) const {
  const SequenceSlice& slice = *task.slice;
  const int sharing = shape_.heads / shape_.kv_heads;
  thread_local std::vector<float> scores;
  const size_t room = size_t{kMaxQueries} * kPageTokens * slice.page_count;
  if (scores.size() < room) scores.resize(room);

  QueryGroup group{.count = std::min(kMaxQueries, slice.token_count * sharing - task.first_query),
                   .head_size = shape_.head_size,
                   .scale = attention.scale,
                   .soft_cap = attention.soft_cap,
                   .block = block_in_first_page(attention.layer, task.kv_head),
                   .page_elements = step_.pool.page_bytes() / sizeof(Bf16),
                   .pages = &step_.plan.pages[slice.first_page],
                   .scores = scores.data()};
  for (int i = 0; i < group.count; ++i) {
    const int token = (task.first_query + i) / sharing;
    const int column = (task.kv_head * sharing + (task.first_query + i) % sharing) * shape_.head_size;
    const int end = slice.first_position + token + 1;
    group.queries[i] = {qkv[slice.first_token + token] + column, out[slice.first_token + token] + column,
                        attention.window ? std::max(0, end - attention.window) : 0, end};
  }
  step_.simd.attend(group);
}

}  // namespace troupe::kernels::cpu
