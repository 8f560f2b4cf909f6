#pragma once

#include <cstddef>
#include <span>

namespace troupe::kernels {

// A device's place in a tensor-parallel group.
struct Shard {
  int index = 0;  // 0 leads
  int count = 1;
};

// The other shards of a group, as host code reaches them. Every shard makes the same calls in the same order.
// They block, and throw once the group has broken.
class Peers {
 public:
  virtual ~Peers() = default;

  // Every shard gets the same bits.
  virtual void all_reduce(std::span<float> values) = 0;
  // Gives every shard the leader's bytes.
  virtual void broadcast(std::span<std::byte> bytes) = 0;
};

}  // namespace troupe::kernels
