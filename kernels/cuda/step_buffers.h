#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/cuda/handles.h"
#include "kernels/cuda/step_tables.h"

namespace troupe::kernels::cuda {

// Where a step's tables lie on the device.
struct StepArrays {
  TokenInfo* tokens;
  PageId* pages;
  uint8_t* site_flags;
  SampleInfo* samples;
  PooledInfo* pooled;
  TokenAdjustment* adjustments;
  std::array<LoraTile*, kTileUses> tiles;
  LowRankTable low_rank;
  SliceArrays slices;
  AttentionWork work;
  PageId* later_kv_pages;
  bool moved;  // since the step before, so that recorded graphs are void
};

// Pinned memory that a step's tables leave from. Each step in flight needs its own.
struct Staging {
  PinnedBytes memory;
  size_t bytes = 0;
};

// One device buffer for each table. Steps run in order on one stream, so they share them.
class StepBuffers {
 public:
  StepArrays upload(const StepPlan& plan, const StepTables& tables, Staging& staging, cudaStream_t stream);
  // Masks need a StepBuffers of their own, which holds no tables.
  const MaskWord* upload(std::span<const MaskWord> masks, Staging& staging, cudaStream_t stream);

 private:
  struct Buffer {
    DeviceArray<std::byte> memory;
    size_t bytes = 0;
    std::span<const std::byte> content;
  };

  template <class T>
  T* add(std::span<const T> table, size_t first_bytes);
  void send(Staging& staging, cudaStream_t stream);

  std::array<Buffer, kStepTables> buffers_;
  // Freeing would wait for the device, which may be waiting for another shard.
  std::vector<DeviceArray<std::byte>> outgrown_;
  std::vector<PinnedBytes> outgrown_staging_;
  size_t added_ = 0;
  bool moved_ = false;
};

}  // namespace troupe::kernels::cuda
