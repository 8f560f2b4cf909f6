#include "kernels/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/cpu/token_ops.h"

namespace troupe::kernels::cpu {

size_t ExpertRunner::floats_for_token(const ModelShape& shape) {
  // Twice the hidden width, since the products' operands are gathered too.
  return shape.experts.chosen *
         (RowBuffer::stride_for(2 * shape.experts.width) + 2 * RowBuffer::stride_for(shape.hidden));
}

void ExpertRunner::run(const Step& step, LinearRunner& linear, const Experts& experts, Rows scores, Rows in,
                       Rows out) {
  choices_.resize(step.tokens.size() * shape_.chosen);
  for_each_token(step, 256 * shape_.count, [&](size_t i) { choose(experts, scores[i], choices_of(i)); });
  sort_by_expert(step);

  const auto rows_in = [count = static_cast<int>(choices_.size())](Scratch& scratch, int width) {
    return Rows{scratch.room<float>(count * RowBuffer::stride_for(width)), RowBuffer::stride_for(width),
                count};
  };
  const int width = shape_.width;
  const Rows widened = rows_in(widened_, 2 * width);
  const Rows results = rows_in(results_, hidden_);
  linear.run_experts(step, experts.gate_and_up, groups_, adapters_, sources_, in, widened);
  step.threads.run(groups_.size(), choices_.size() * width * 32, [&](size_t task) {
    for (int i = 0; i < groups_[task].count; ++i) {
      float* gate = widened[groups_[task].first + i];
      if (experts.limit != 0) {
        step.simd.activate_clamped(gate, gate + width, width, experts.limit, experts.sharpness, gate);
      } else {
        step.simd.activate(experts.activation, gate, gate + width, width, gate);
      }
    }
  });
  linear.run_experts(step, experts.down, groups_, adapters_, {}, widened, results);

  for_each_token(step, 8 * shape_.chosen * hidden_, [&](size_t i) {
    if (experts.shared_gate) {
      step.simd.scale(out[i], hidden_, 1 / (1 + std::exp(-scores[i][*experts.shared_gate])), out[i]);
    } else {
      std::fill_n(out[i], hidden_, 0.0F);
    }
    for (const Choice& choice : choices_of(i))
      step.simd.add_scaled(results[choice.row], hidden_, choice.weight, out[i]);
  });
}

// With NaN among the scores it still chooses different experts, and their weights are NaN.
void ExpertRunner::choose(const Experts& experts, const float* scores, std::span<Choice> chosen) const {
  bool spoilt = false;
  for (int expert = 0; expert < shape_.count; ++expert) {
    spoilt |= std::isnan(scores[expert]);
    int place = std::min(expert, shape_.chosen);
    for (; place > 0 && scores[expert] > scores[chosen[place - 1].expert]; --place) {
      if (place < shape_.chosen) chosen[place] = chosen[place - 1];
    }
    if (place < shape_.chosen) chosen[place].expert = expert;
  }
  const auto odds = [&](int expert) { return std::exp(scores[expert] - scores[chosen[0].expert]); };
  float total = spoilt ? NAN : 0;
  for (int i = 0; i < (experts.softmax_over_all ? shape_.count : shape_.chosen); ++i)
    total += odds(experts.softmax_over_all ? i : chosen[i].expert);
  for (Choice& choice : chosen)
    choice.weight =
        odds(choice.expert) / total * (experts.scales ? floats(experts.scales)[choice.expert] : 1);
}

// An expert's rows stay in the order of their tokens, so each adapter's lie together.
void ExpertRunner::sort_by_expert(const Step& step) {
  std::vector<int> next_row(shape_.count);
  for (const Choice& choice : choices_) ++next_row[choice.expert];
  groups_.clear();
  for (int expert = 0, first = 0; expert < shape_.count; ++expert) {
    const int count = std::exchange(next_row[expert], first);
    if (count > 0) groups_.push_back({first, count, expert});
    first += count;
  }
  sources_.resize(choices_.size());
  for (size_t i = 0; i < choices_.size(); ++i) {
    choices_[i].row = next_row[choices_[i].expert]++;
    sources_[choices_[i].row] = static_cast<int>(i / shape_.chosen);
  }

  adapters_.clear();
  for (const auto& [first, count, expert] : groups_) {
    for (int row = first; row < first + count; ++row) {
      const PackView* pack = step.tokens[sources_[row]].pack;
      if (pack == nullptr) continue;
      if (row == first || step.tokens[sources_[row - 1]].pack != pack)
        adapters_.push_back({row, 0, pack, expert});
      ++adapters_.back().count;
    }
  }
}

}  // namespace troupe::kernels::cpu
