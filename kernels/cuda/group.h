#pragma once

#include <cuda_runtime.h>

#include <memory>

#include "kernels/peers.h"

namespace troupe::kernels::cuda {

// One shard's end of a tensor-parallel group. Once aborted it stays so.
class Group {
 public:
  Group();
  // Aborts. Destroy the graphs that hold its collectives first.
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  // Waits for the other shards.
  void connect(const std::shared_ptr<Peers>& peers, Shard shard, int device);
  // In place, on bf16 or fp32. A graph may record it.
  void all_reduce(void* values, size_t count, cudaDataType_t type, cudaStream_t stream);
  // Any thread may call it. Running collectives end, with wrong results.
  void abort();
  // Throws if results may be wrong.
  void require_intact() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace troupe::kernels::cuda
