#include "kernels/cpu/recurrence.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/token_ops.h"

namespace troupe::kernels::cpu {
namespace {

constexpr int kHistory = kConvolutionTaps - 1;

// A slice's state in its pages. Offsets count floats.
class PagedState {
 public:
  PagedState(const Step& step, const SequenceSlice& slice)
      : step_(step), slice_(slice), page_floats_(step.pool.page_bytes() / sizeof(float)) {}

  // Lets `change` work on some of the floats in one piece, which is the page itself wherever it can be.
  void update(size_t first, size_t count, const auto& change) const {
    thread_local Scratch spare;
    const bool in_one_page = first % page_floats_ + count <= page_floats_;
    float* values = in_one_page ? at(slice_.first_state_page, first) : spare.room<float>(count);
    if (slice_.first_position == 0) {
      std::fill_n(values, count, 0.0F);
    } else if (values != at(slice_.first_source_page, first)) {
      for_each_run(slice_.first_source_page, first, count,
                   [&](float* run, size_t done, size_t size) { std::copy_n(run, size, values + done); });
    }
    change(values);
    if (in_one_page) return;
    for_each_run(slice_.first_state_page, first, count,
                 [&](float* run, size_t done, size_t size) { std::copy_n(values + done, size, run); });
  }

 private:
  float* at(int first_page, size_t offset) const {
    return reinterpret_cast<float*>(step_.pool.page(step_.plan.pages[first_page + offset / page_floats_])) +
           offset % page_floats_;
  }

  void for_each_run(int first_page, size_t first, size_t count, const auto& visit) const {
    for (size_t done = 0, size = 0; done < count; done += size) {
      size = std::min(count - done, page_floats_ - (first + done) % page_floats_);
      visit(at(first_page, first + done), done, size);
    }
  }

  const Step& step_;
  const SequenceSlice& slice_;
  size_t page_floats_;
};

class RecurrentLayer {
 public:
  RecurrentLayer(const Step& step, const RecurrentShape& shape, const Recurrence& layer, Rows projected,
                 Rows convolved)
      : step_(step), shape_(shape), layer_(layer), projected_(projected), convolved_(convolved) {}

  // `head` counts the queries', then the keys', then the values'.
  void convolve(const SequenceSlice& slice, int head) const {
    const int value_head = head - 2 * shape_.key_heads;
    const int size = value_head < 0 ? shape_.key_size : shape_.value_size;
    const int first = value_head < 0 ? head * size : 2 * shape_.key_width() + value_head * size;
    const Rows in = part_of(projected_, slice, first);
    const Rows out = part_of(convolved_, slice, first);
    PagedState(step_, slice)
        .update(shape_.history_at(layer_.layer) + kHistory * first, kHistory * size, [&](float* history) {
          const auto input = [&](int token) -> const float* {
            return token >= 0 ? in[token] : history + (kHistory + token) * size;
          };
          for (int i = 0; i < in.count; ++i) {
            step_.simd.convolve({input(i - 3), input(i - 2), input(i - 1), input(i)},
                                floats(layer_.convolution) + first, shape_.channels(), size, out[i]);
          }
          for (int i = 0; i < kHistory; ++i)
            std::copy_n(input(slice.certain_count() - kHistory + i), size, history + i * size);
        });
    if (value_head >= 0) return;

    // An RMS norm leaves a length of sqrt(size).
    std::array<float, kMaxRecurrentHeadSize> weight;
    weight.fill(1 / (head < shape_.key_heads ? size : std::sqrt(static_cast<float>(size))));
    for (int i = 0; i < out.count; ++i)
      step_.simd.normalize(out[i], size, NormKind::rms, 1e-6F / size, weight.data(), nullptr, out[i]);
  }

  void recur(const SequenceSlice& slice, int head, Rows rates, Rows all_out) const {
    thread_local Scratch scratch;
    float* decays = scratch.room<float>(2 * slice.token_count);
    float* strengths = decays + slice.token_count;
    for (int i = 0; i < slice.token_count; ++i) {
      const float* row = rates[slice.first_token + i];
      const float a = row[layer_.first_a + head] + floats(layer_.step_bias)[head];
      decays[i] = std::exp(floats(layer_.decay)[head] * (a > 20 ? a : std::log1p(std::exp(a))));
      strengths[i] = 1 / (1 + std::exp(-row[layer_.first_b + head]));
    }

    const int size = shape_.value_size;
    const int first_query = head / (shape_.value_heads / shape_.key_heads) * shape_.key_size;
    const Rows out = part_of(all_out, slice, head * size);
    for (int column = 0; column < size; column += kStateColumns) {
      const DeltaTokens tokens{part_of(convolved_, slice, first_query),
                               part_of(convolved_, slice, shape_.key_width() + first_query),
                               part_of(convolved_, slice, 2 * shape_.key_width() + head * size + column),
                               decays,
                               strengths,
                               shape_.key_size,
                               out.from_column(column)};
      PagedState(step_, slice)
          .update(shape_.matrix_at(layer_.layer, head) + column * shape_.key_size,
                  kStateColumns * shape_.key_size,
                  [&](float* state) { pass_tokens(tokens, slice.certain_count(), state); });
    }

    const Rows gates = part_of(projected_, slice, shape_.channels() + head * size);
    for (int i = 0; i < out.count; ++i) {
      apply_norm(step_.simd, layer_.norm, step_.tokens[slice.first_token].pack, out[i], size, out[i]);
      step_.simd.activate(Activation::silu, gates[i], out[i], size, out[i]);
    }
  }

 private:
  // A draft's tokens may be taken back, so they pass through a copy of the state.
  void pass_tokens(const DeltaTokens& tokens, int certain, float* state) const {
    step_.simd.delta_rule(tokens.slice(0, certain), state);
    if (certain == tokens.out.count) return;
    std::array<float, size_t{kStateColumns} * kMaxRecurrentHeadSize> copy;
    std::copy_n(state, kStateColumns * shape_.key_size, copy.data());
    step_.simd.delta_rule(tokens.slice(certain, tokens.out.count - certain), copy.data());
  }

  static Rows part_of(Rows rows, const SequenceSlice& slice, int first_column) {
    return rows.slice(slice.first_token, slice.token_count).from_column(first_column);
  }

  const Step& step_;
  const RecurrentShape& shape_;
  const Recurrence& layer_;
  Rows projected_;
  Rows convolved_;
};

}  // namespace

void run_recurrence(const Step& step, const RecurrentShape& shape, const Recurrence& recurrence,
                    Rows projected, Rows rates, Rows convolved, Rows out) {
  const RecurrentLayer layer(step, shape, recurrence, projected, convolved);
  const std::vector<SequenceSlice>& slices = step.plan.slices;
  // Neighbouring tasks have different slices, so each thread gets a share of a long prompt's heads.
  const auto for_each_head = [&](int heads, size_t work, const auto& body) {
    step.threads.run(heads * slices.size(), step.tokens.size() * work, [&](size_t task) {
      body(slices[task % slices.size()], static_cast<int>(task / slices.size()));
    });
  };
  for_each_head(2 * shape.key_heads + shape.value_heads, 64 * shape.channels(),
                [&](const SequenceSlice& slice, int head) { layer.convolve(slice, head); });
  for_each_head(shape.value_heads, 8 * shape.matrix_at(1, 0),
                [&](const SequenceSlice& slice, int head) { layer.recur(slice, head, rates, out); });
}

}  // namespace troupe::kernels::cpu
