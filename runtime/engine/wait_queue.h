#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/engine/sequence.h"

namespace troupe {

// The waiting requests, and whose turn it is: the oldest request of the tenant that has the least of the
// batch for its weight. With one tenant that is simply the oldest.
class WaitQueue {
  using Line = std::map<uint64_t, Sequence*>;  // by arrival

  struct Tenant {
    Line waiting;
    int running = 0;
  };

 public:
  // Visits the waiting requests in turn, as though each visited one that isn't passed over were admitted.
  // The queue must not change meanwhile, but for the removal of visited requests.
  class Walk {
   public:
    // Null at the end.
    Sequence* next();
    // The request last visited takes no share of the batch after all.
    void pass_over() { --last_->running; }

   private:
    friend WaitQueue;
    struct Place {
      Line::const_iterator next;
      size_t left;
      int running;
    };
    std::vector<Place> places_;
    Place* last_ = nullptr;
  };

  Walk walk() const;
  int size() const { return size_; }
  int64_t tokens() const { return tokens_; }

  void add(Sequence& sequence);
  void remove(const Sequence& sequence);
  // Counts the tenant's requests in the batch.
  void count_running(const Sequence& sequence, int change);

  // Whether `running`'s tenant would still have at least the share of `waiting`'s if the two changed places.
  bool should_yield(const Sequence& running, const Sequence& waiting) const;

 private:
  void drop_if_idle(const std::string& tenant);

  std::map<std::string, Tenant> tenants_;
  int size_ = 0;
  int64_t tokens_ = 0;
};

}  // namespace troupe
