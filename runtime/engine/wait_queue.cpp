#include "runtime/engine/wait_queue.h"

namespace troupe {
namespace {

double share(int running, const Sequence& sequence) {
  return running / double{sequence.request.tenant_weight};
}

}  // namespace

Sequence* WaitQueue::Walk::next() {
  const auto turn = [](const Place& place) {
    return std::pair(share(place.running, *place.next->second), place.next->first);
  };
  last_ = nullptr;
  for (Place& place : places_) {
    if (place.left > 0 && (last_ == nullptr || turn(place) < turn(*last_))) last_ = &place;
  }
  if (last_ == nullptr) return nullptr;
  --last_->left;
  ++last_->running;
  return (last_->next++)->second;
}

WaitQueue::Walk WaitQueue::walk() const {
  Walk walk;
  for (const auto& [name, tenant] : tenants_)
    walk.places_.push_back({tenant.waiting.begin(), tenant.waiting.size(), tenant.running});
  return walk;
}

void WaitQueue::add(Sequence& sequence) {
  tenants_[sequence.request.tenant].waiting.emplace(sequence.arrival, &sequence);
  ++size_;
  tokens_ += sequence.known();
}

void WaitQueue::remove(const Sequence& sequence) {
  tenants_.at(sequence.request.tenant).waiting.erase(sequence.arrival);
  --size_;
  tokens_ -= sequence.known();
  drop_if_idle(sequence.request.tenant);
}

void WaitQueue::count_running(const Sequence& sequence, int change) {
  tenants_[sequence.request.tenant].running += change;
  drop_if_idle(sequence.request.tenant);
}

bool WaitQueue::should_yield(const Sequence& running, const Sequence& waiting) const {
  return running.request.tenant != waiting.request.tenant &&
         share(tenants_.at(running.request.tenant).running - 1, running) >=
             share(tenants_.at(waiting.request.tenant).running + 1, waiting);
}

void WaitQueue::drop_if_idle(const std::string& tenant) {
  const auto found = tenants_.find(tenant);
  if (found->second.running == 0 && found->second.waiting.empty()) tenants_.erase(found);
}

}  // namespace troupe
