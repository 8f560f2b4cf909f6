#pragma once

// The CPU back end's resources, and a step as its operations see it.

#include <memory>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/mapping.h"
#include "kernels/cpu/page_pool.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/strip_matrix.h"
#include "kernels/cpu/thread_pool.h"

namespace troupe::kernels::cpu {

struct FloatVector final : Vector {
  explicit FloatVector(std::span<const float> source);

  std::vector<float> values;  // padded with zeros to whole strips
};

class RowBuffer final : public Activations {
 public:
  RowBuffer(int capacity, int width, const Seating& seating);

  // The extra cache line keeps the rows of a block from competing for one set of the cache.
  static size_t stride_for(int width) { return round_up(width, kStrip) + 16; }

  int width() const { return width_; }
  Rows rows(int count) const { return {reinterpret_cast<float*>(memory_.get()), stride_, count}; }

 private:
  int width_;
  size_t stride_;
  std::shared_ptr<std::byte> memory_;
};

// The stride of rows in bf16, with an extra cache line for the same reason.
constexpr size_t rounded_stride_bytes(size_t width) { return round_up(width, 64) * sizeof(Bf16) + 64; }

// out[:, :outputs] += shrunk * `up`, which lies at up_index
void add_low_rank(const Simd& simd, Rows shrunk, int rank, const Bf16* up, int outputs, Rows out);

inline const StripMatrix& strips_of(const std::shared_ptr<const Matrix>& matrix) {
  return static_cast<const StripMatrix&>(*matrix);
}

inline const float* floats(const std::shared_ptr<const Vector>& vector) {
  return vector ? static_cast<const FloatVector&>(*vector).values.data() : nullptr;
}

// Consecutive rows that use one adapter.
struct AdapterRows {
  int first = 0;
  int count = 0;
  const PackView* pack = nullptr;
  int expert = 0;
};

// Consecutive rows that pass through one expert. A plain layer is a single expert.
struct ExpertRows {
  int first = 0;
  int count = 0;
  int expert = 0;
};

struct StepToken {
  TokenId id = 0;  // never pending
  int position = 0;
  const SequenceSlice* slice = nullptr;
  const PackView* pack = nullptr;  // null for the base
};

struct Step {
  const Simd& simd;
  ThreadPool& threads;
  const PagePool& pool;
  const StepPlan& plan;
  std::vector<StepToken> tokens;
  std::vector<PackView> packs;  // one for each of the plan's segments
  std::vector<AdapterRows> segments;
};

}  // namespace troupe::kernels::cpu
