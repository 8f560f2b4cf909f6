#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace troupe {

// Keeps values whose weights add up to at most a budget. The one unused for longest goes first.
template <class Value>
class Lru {
 public:
  struct Entry {
    std::string key;
    Value value;
    uint64_t weight = 1;
  };

  explicit Lru(uint64_t budget) : budget_(budget) {}
  Lru(const Lru&) = delete;
  Lru& operator=(const Lru&) = delete;

  // Returns what had to go. An entry that is larger than the whole budget comes straight back.
  std::vector<Entry> put(std::string key, Value value, uint64_t weight = 1) {
    erase(key);
    Entry entry{std::move(key), std::move(value), weight};
    std::vector<Entry> evicted;
    if (weight > budget_) {
      evicted.push_back(std::move(entry));
      return evicted;
    }
    while (used_ + weight > budget_) {
      used_ -= entries_.back().weight;
      index_.erase(entries_.back().key);
      evicted.push_back(std::move(entries_.back()));
      entries_.pop_back();
    }
    used_ += weight;
    entries_.push_front(std::move(entry));
    index_[entries_.front().key] = entries_.begin();
    return evicted;
  }

  // Both give null if it is absent.
  Value* use(std::string_view key) { return move_before(entries_.begin(), key); }
  const Value* peek(std::string_view key) const {
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : &found->second->value;
  }

  // Makes it the next to go, unless it is used first.
  void demote(std::string_view key) { move_before(entries_.end(), key); }

  bool erase(std::string_view key) {
    const auto found = index_.extract(key);
    if (!found) return false;
    used_ -= found.mapped()->weight;
    entries_.erase(found.mapped());
    return true;
  }

  // The most recently used first.
  const std::list<Entry>& entries() const { return entries_; }
  uint64_t used() const { return used_; }
  uint64_t budget() const { return budget_; }

 private:
  using Position = typename std::list<Entry>::iterator;

  Value* move_before(Position position, std::string_view key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(position, entries_, found->second);
    return &found->second->value;
  }

  uint64_t budget_;
  uint64_t used_ = 0;
  std::list<Entry> entries_;
  std::unordered_map<std::string_view, Position> index_;
};

}  // namespace troupe
