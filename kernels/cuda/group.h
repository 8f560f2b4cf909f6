#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <memory>

#include "kernels/peers.h"

namespace troupe::kernels::cuda {

// One shard's end of a tensor-parallel group. Once broken it stays so.
class Group {
 public:
  Group();
  // Aborts. Destroy the graphs that hold its collectives first.
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  // Waits for the other shards. `device` is current.
  void connect(std::shared_ptr<Peers> peers, Shard shard, int device,
               std::chrono::milliseconds patience = std::chrono::minutes(2));
  // In place, on bf16 or fp32. A graph may record it.
  void all_reduce(void* values, size_t count, cudaDataType_t type, cudaStream_t stream);
  // Every shard calls it, with its own event. If it returns, the sums before the events are right.
  void await(cudaEvent_t done);
  // Any thread may call it, and it never blocks. Running collectives end, with wrong results.
  void abort();
  // Throws if this shard knows that the group has broken.
  void require_intact() const;

 private:
  class Communicator;
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Peers> peers_;
};

}  // namespace troupe::kernels::cuda
