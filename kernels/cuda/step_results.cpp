#include "kernels/cuda/step_results.h"

#include <algorithm>
#include <numeric>

namespace troupe::kernels::cuda {

DeviceResults::DeviceResults(const Capacity& capacity, cudaStream_t stream)
    : choices(allocate_zeros<Choosing>(capacity.result_bytes() / sizeof(Choosing), stream)),
      top(allocate_zeros<TokenLogprob>(capacity.top_bytes() / sizeof(TokenLogprob), stream)),
      values(allocate_zeros<float>(capacity.value_bytes() / sizeof(float), stream)) {}

HostResults::HostResults(const Capacity& capacity)
    : hidden_(capacity.hidden),
      choices_(allocate_pinned(capacity.result_bytes())),
      top_(allocate_pinned(capacity.top_bytes())),
      values_(allocate_pinned(capacity.value_bytes())) {}

void HostResults::expect(const StepPlan& plan, const StepTables& tables) {
  padded_samples_ = tables.shape.sample_rows;
  has_processed_rows_ = std::ranges::any_of(plan.samples, &SampleRow::processed);
  top_counts_.clear();
  value_counts_.clear();
  for (const SampleRow& row : plan.samples) top_counts_.push_back(row.top_logprobs);
  for (const PooledRow& row : plan.pooled) value_counts_.push_back(row.labels > 0 ? row.labels : hidden_);
}

void HostResults::send(const DeviceResults& from, cudaStream_t stream) const {
  TransferArgs args{};
  const auto add = [&](const auto* array, size_t count, const PinnedBytes& to) {
    const size_t bytes = round_up(static_cast<int>(count * sizeof *array), kTransferAlignment);
    if (count > 0) args.ranges[args.count++] = {reinterpret_cast<const std::byte*>(array), to.get(), bytes};
  };
  add(from.choices.get(), top_counts_.size(), choices_);
  add(from.top.get(), top_counts_.empty() ? 0 : std::ranges::max(top_counts_) * padded_samples_, top_);
  add(from.values.get(), std::reduce(value_counts_.begin(), value_counts_.end()), values_);
  if (args.count > 0) transfer(args, stream);
}

std::vector<SampleResult> HostResults::read() const {
  const auto* choices = reinterpret_cast<const Choosing*>(choices_.get());
  const auto* top = reinterpret_cast<const TokenLogprob*>(top_.get());
  const auto* values = reinterpret_cast<const float*>(values_.get());
  std::vector<SampleResult> results;
  results.reserve(top_counts_.size() + value_counts_.size());
  for (size_t row = 0; row < top_counts_.size(); ++row) {
    results.push_back({.chosen = choices[row].chosen, .rank = choices[row].rank});
    for (int place = 0; place < top_counts_[row]; ++place)
      results.back().top.push_back(top[place * padded_samples_ + row]);
  }
  for (const int count : value_counts_) {
    results.push_back({.values = {values, values + count}});
    values += count;
  }
  return results;
}

}  // namespace troupe::kernels::cuda
