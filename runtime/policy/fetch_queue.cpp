#include "runtime/policy/fetch_queue.h"

#include <bit>

namespace troupe {

void FetchQueue::add(std::string content, uint64_t bytes, Share share) {
  // Each class of sizes, a factor of four wide, queues as a tenant of its own.
  share.tenant += static_cast<char>(std::bit_width(bytes) / 2);
  ++arrivals_;
  waiting_.add(share, {0, arrivals_}, {std::move(content), bytes, share, arrivals_},
               static_cast<double>(bytes));
}

bool FetchQueue::needs_room(uint64_t pack_bytes) { return next(0) && !next(pack_bytes); }

std::optional<std::string> FetchQueue::begin_next(uint64_t pack_bytes) {
  const Waiting* found = next(pack_bytes);
  if (found == nullptr) return std::nullopt;
  const Waiting chosen = *found;
  running_[chosen.content] = chosen.bytes;
  waiting_.serve(chosen.line, static_cast<double>(chosen.bytes));
  waiting_.remove(chosen.line, {0, chosen.arrival});
  return chosen.content;
}

const FetchQueue::Waiting* FetchQueue::next(uint64_t pack_bytes) {
  const auto* first = running_.size() < kAtOnce ? waiting_.walk().next() : nullptr;
  if (first == nullptr) return nullptr;
  uint64_t held = pack_bytes;
  for (const auto& [content, bytes] : running_) held += bytes;
  return held == 0 || held + first->item.bytes <= budget_ ? &first->item : nullptr;
}

}  // namespace troupe
