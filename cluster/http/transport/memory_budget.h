#pragma once

#include <atomic>
#include <memory>

namespace troupe::http {

// Bounds what a front holds for all of its clients together: their bodies, their answers and their unread
// replies. Any thread may use it.
struct MemoryBudget {
  static constexpr size_t kUsualLimit = size_t{2} << 30;

  explicit MemoryBudget(size_t limit = kUsualLimit) : limit(limit) {}

  const size_t limit;
  std::atomic<size_t> used = 0;
};

// One client's part of a budget.
class MemoryClaim {
 public:
  // Always granted, so that those who fill the budget can't shut out ordinary requests.
  static constexpr size_t kSmallBytes = 256 << 10;

  explicit MemoryClaim(std::shared_ptr<MemoryBudget> budget) : budget_(std::move(budget)) {}
  MemoryClaim(const MemoryClaim&) = delete;
  ~MemoryClaim() { budget_->used -= bytes_; }

  size_t bytes() const { return bytes_; }

  // False, with nothing changed, if there is no room.
  [[nodiscard]] bool resize(size_t bytes) {
    if (bytes > bytes_ && bytes > kSmallBytes && budget_->used + (bytes - bytes_) > budget_->limit)
      return false;
    budget_->used += bytes - bytes_;
    bytes_ = bytes;
    return true;
  }

 private:
  const std::shared_ptr<MemoryBudget> budget_;
  size_t bytes_ = 0;
};

}  // namespace troupe::http
