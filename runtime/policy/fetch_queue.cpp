#include "runtime/policy/fetch_queue.h"

#include <algorithm>
#include <utility>

namespace troupe {

void FetchQueue::add(std::string content, uint64_t bytes) { waiting_.push_back({std::move(content), bytes}); }

bool FetchQueue::needs_room(uint64_t pack_bytes) const { return next_fits(0) && !next_fits(pack_bytes); }

std::optional<std::string> FetchQueue::begin_next(uint64_t pack_bytes) {
  if (!next_fits(pack_bytes)) return std::nullopt;
  const auto chosen = next();
  overtaking_bytes_ = chosen == waiting_.begin() ? 0 : overtaking_bytes_ + chosen->bytes;
  running_[chosen->content] = chosen->bytes;
  std::string content = chosen->content;
  waiting_.erase(chosen);
  return content;
}

std::deque<FetchQueue::Waiting>::const_iterator FetchQueue::next() const {
  const auto smallest = std::ranges::min_element(waiting_, {}, &Waiting::bytes);
  return overtaking_bytes_ + smallest->bytes <= waiting_.front().bytes ? smallest : waiting_.begin();
}

bool FetchQueue::next_fits(uint64_t pack_bytes) const {
  if (waiting_.empty() || running_.size() >= kAtOnce) return false;
  uint64_t held = pack_bytes;
  for (const auto& [content, bytes] : running_) held += bytes;
  return held == 0 || held + next()->bytes <= budget_;
}

}  // namespace troupe
