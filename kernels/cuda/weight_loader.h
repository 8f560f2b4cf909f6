#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/resources.h"

namespace troupe::kernels::cuda {

// Brings weights to the device through one pinned buffer. Each call waits for its copies.
class WeightLoader {
 public:
  explicit WeightLoader(cudaStream_t stream) : stream_(stream) {}

  std::shared_ptr<const Matrix> matrix(int outputs, int inputs, const RowReader& read);
  std::shared_ptr<const Matrix> packed(const PackedMatrix& described, const PackedReader& read);
  std::shared_ptr<const Vector> vector(std::span<const float> values);

 private:
  void upload(void* to, const void* from, size_t bytes);

  static constexpr size_t kBufferBytes = size_t{8} << 20;
  cudaStream_t stream_;
  PinnedBytes buffer_ = allocate_pinned(kBufferBytes);
};

}  // namespace troupe::kernels::cuda
