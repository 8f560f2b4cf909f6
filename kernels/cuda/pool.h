#pragma once

#include <deque>
#include <mutex>
#include <span>

#include "kernels/cuda/handles.h"
#include "kernels/direct_pages.h"
#include "kernels/step.h"

namespace troupe::kernels::cuda {

// The pages, and the stream that brings packs into them beside the running step.
class Pool final : public DirectPages {
 public:
  Pool(int device, int pages, size_t page_bytes);

  void start_copy(std::span<const std::byte> source, std::span<const PageId> pages);
  uint64_t finished_copies();
  cudaStream_t stream() const { return stream_.get(); }

  bool on_gpu() const override { return true; }
  std::byte* data() const override { return memory_.get(); }
  void attach_thread() const override;
  uint64_t checksum(Runs runs) override;
  void read(Runs runs, std::byte* into) override;

 private:
  int device_;
  size_t page_bytes_;
  DeviceArray<std::byte> memory_;
  Stream stream_ = make_stream();
  std::deque<Event> running_;
  uint64_t finished_ = 0;

  // Apart, so that a checksum, which a request waits for, never queues behind a read.
  Stream read_stream_ = make_stream();
  Stream checksum_stream_ = make_stream();
  std::mutex checksum_mutex_;  // guards partial_sums_
  PinnedBytes partial_sums_;
};

}  // namespace troupe::kernels::cuda
