#pragma once

#include <deque>
#include <span>

#include "kernels/cuda/handles.h"
#include "kernels/step.h"

namespace troupe::kernels::cuda {

// The pages, and the stream that brings packs into them beside the running step.
class Pool {
 public:
  Pool(int pages, size_t page_bytes);

  std::byte* data() const { return memory_.get(); }
  void start_copy(std::span<const std::byte> source, std::span<const PageId> pages);
  uint64_t finished_copies();
  cudaStream_t stream() const { return stream_.get(); }

 private:
  size_t page_bytes_;
  DeviceArray<std::byte> memory_;
  Stream stream_ = make_stream();
  std::deque<Event> running_;
  uint64_t finished_ = 0;
};

}  // namespace troupe::kernels::cuda
