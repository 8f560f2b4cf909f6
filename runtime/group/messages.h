#pragma once

// What shards tell each other. Structs travel as raw bytes, since a cluster admits only nodes of one build.

#include <vector>

#include "kernels/backend.h"
#include "runtime/common/link.h"

namespace troupe::group {

inline constexpr int kLeader = 0;

// A follower's first message.
struct Greeting {
  kernels::StepLimits limits;
  size_t page_bytes = 0;
  int pages = 0;
  bool asynchronous = false;
};

// The leader sends each order just before it does the same. A plan follows `launch`, and masks `apply_masks`.
enum class StepOrder : uint8_t { launch, apply_masks, collect };

// Announces a pack. Its pages and tiles follow, and the follower answers with a byte once it has them.
struct PackHeading {
  size_t tile_bytes = 0;
  int vocab = 0;
};

template <class Value>
void send_value(Link& link, int shard, const Value& value) {
  static_assert(std::is_trivially_copyable_v<Value>);
  link.send(shard, std::as_bytes(std::span(&value, 1)));
}

template <class Value>
Value receive_value(Link& link, int shard) {
  Value value;
  link.receive(shard, std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

// StepOrder::launch and the plan, less its segments' directories, which the follower has from the packs.
std::vector<std::byte> encode_plan(const kernels::StepPlan& plan);
kernels::StepPlan receive_plan(Link& link);
// StepOrder::apply_masks and the masks.
std::vector<std::byte> encode_masks(const std::vector<kernels::MaskWord>& masks);
std::vector<kernels::MaskWord> receive_masks(Link& link);

void send_pages(Link& link, int shard, const std::vector<kernels::PageId>& pages);
std::vector<kernels::PageId> receive_pages(Link& link);

// The leader adds the shards' values in order and sends the sums back.
std::shared_ptr<kernels::Peers> peers_over(std::shared_ptr<Link> link, kernels::Shard shard);

}  // namespace troupe::group
