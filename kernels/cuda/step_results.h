#pragma once

#include "kernels/cuda/handles.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/step_tables.h"

namespace troupe::kernels::cuda {

// Where steps leave their results on the device. The next step finds its pending tokens there.
struct DeviceResults {
  DeviceResults(const Capacity& capacity, cudaStream_t stream);

  DeviceArray<Choosing> choices;
  DeviceArray<TokenLogprob> top;
  DeviceArray<float> values;
};

// Brings one step's results to the host, and only as many as its plan asks for.
class HostResults {
 public:
  explicit HostResults(const Capacity& capacity);

  void expect(const StepPlan& plan, const StepTables& tables);
  bool has_processed_rows() const { return has_processed_rows_; }
  void send(const DeviceResults& from, cudaStream_t stream) const;
  // Call it once the transfer that send() queued is done.
  std::vector<SampleResult> read() const;

 private:
  int hidden_;
  PinnedBytes choices_;
  PinnedBytes top_;
  PinnedBytes values_;
  size_t padded_samples_ = 0;
  std::vector<int> top_counts_;    // by sample
  std::vector<int> value_counts_;  // by pooled row
  bool has_processed_rows_ = false;
};

}  // namespace troupe::kernels::cuda
