#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/policy/share.h"

namespace troupe {

// Decides whose turn it is at anything that tenants share, by their weights and the work that they have had.
//
// This is self-clocked fair queuing. Each tenant has a mark: its work so far, over its weight. The next item
// is the one that would leave its tenant with the lowest mark, so a small item overtakes a row of large ones.
// A tenant that begins to wait starts no lower than the last one served, so idling earns nothing.
template <class Item>
class FairQueue {
 public:
  // An item's place in its tenant's line; the lowest goes first.
  struct Place {
    int64_t rank = 0;
    uint64_t arrival = 0;
    auto operator<=>(const Place&) const = default;
  };
  struct Entry {
    Item item;
    double cost = 0;
  };

 private:
  using Line = std::map<Place, Entry>;
  struct Tenant {
    Line line;
    double weight = 1;
    double mark = 0;
  };

 public:
  // Visits the items in turn, as though each were served. During a walk, the caller may charge tenants, and
  // may remove visited items or add them again further ahead.
  class Walk {
   public:
    // Null at the end.
    Entry* next() {
      if (last_.tenant && last_.next != last_.tenant->line.end()) push(last_);
      if (heap_.empty()) return nullptr;
      std::ranges::pop_heap(heap_, later);
      last_ = heap_.back();
      heap_.pop_back();
      mark_before_ = std::exchange(last_.mark, last_.mark_after);
      return &(last_.next++)->second;
    }
    // The item last visited is not served after all.
    void pass_over() { last_.mark = mark_before_; }
    // Skips the item last visited, and all later ones of its tenant.
    void leave_line() { last_ = {}; }

   private:
    friend FairQueue;
    struct Cursor {
      Tenant* tenant = nullptr;
      typename Line::iterator next;
      double mark = 0;
      double mark_after = 0;  // once `next` is served
      uint64_t arrival = 0;
    };
    static bool later(const Cursor& a, const Cursor& b) {
      return std::tie(a.mark_after, a.arrival) > std::tie(b.mark_after, b.arrival);
    }
    void push(Cursor cursor) {
      cursor.mark_after = cursor.mark + (by_count_ ? 1 : cursor.next->second.cost) / cursor.tenant->weight;
      cursor.arrival = cursor.next->first.arrival;
      heap_.push_back(cursor);
      std::ranges::push_heap(heap_, later);
    }

    bool by_count_ = false;
    std::vector<Cursor> heap_;
    Cursor last_;
    double mark_before_ = 0;
  };

  // With `by_count`, every item costs the same, and the tenants' work so far is ignored.
  Walk walk(bool by_count = false) {
    std::erase_if(tenants_,
                  [&](const auto& each) { return each.second.line.empty() && each.second.mark <= clock_; });
    Walk walk;
    walk.by_count_ = by_count;
    for (auto& [name, tenant] : tenants_) {
      if (!tenant.line.empty()) walk.push({&tenant, tenant.line.begin(), by_count ? 0 : tenant.mark});
    }
    return walk;
  }

  // `cost` is the work that it is expected to take. Adding to a taken place replaces what is there.
  void add(const Share& share, Place place, Item item, double cost) {
    tenant_of(share).line.insert_or_assign(place, Entry{std::move(item), cost});
  }
  void remove(const Share& share, Place place) { tenants_.at(share.tenant).line.erase(place); }

  // Counts the work of a turn. Call it before the item is removed. A tenant that was passed over keeps
  // no more credit afterwards than `most_saved`.
  void serve(const Share& share, double work, double most_saved = 0) {
    charge(share, work);

    double& mark = tenants_.at(share.tenant).mark;
    mark = std::max(mark, clock_ - most_saved / share.weight);
    clock_ = std::max(clock_, mark);
  }
  // Counts work that needed no turn.
  void charge(const Share& share, double work) {
    Tenant& tenant = tenant_of(share);
    tenant.mark += work / tenant.weight;
  }
  // Forgets all work so far. Call it when there was enough for all, since nobody's work then cost the others.
  void forgive() {
    clock_ = 0;
    for (auto& [name, tenant] : tenants_) tenant.mark = 0;
  }

 private:
  Tenant& tenant_of(const Share& share) {
    Tenant& tenant = tenants_[share.tenant];
    tenant.weight = share.weight;
    if (tenant.line.empty()) tenant.mark = std::max(tenant.mark, clock_);
    return tenant;
  }

  std::map<std::string, Tenant> tenants_;
  double clock_ = 0;  // the mark of the last one served
};

}  // namespace troupe
