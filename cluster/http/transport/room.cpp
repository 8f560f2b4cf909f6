#include "cluster/http/transport/room.h"

#include <algorithm>

namespace troupe::http {

void Room::Claim::assign(const Share& share, std::function<void()> on_loss) {
  std::unique_lock lock(room_->mutex_, std::defer_lock);
  if (amount_ > room_->small_) lock.lock();
  const size_t counted = counted_;
  if (counted > 0) room_->count(*this, 0);
  share_ = share;
  on_loss_ = std::move(on_loss);
  if (counted > 0) room_->count(*this, counted);
}

bool Room::Claim::resize(size_t amount) {
  if (std::max(amount, amount_) <= room_->small_) {
    amount_ = amount;
    return true;
  }
  const std::lock_guard lock(room_->mutex_);
  if (amount == 0) lost_ = false;
  if (lost_) return false;
  const size_t counted = amount > room_->small_ ? amount : 0;
  // Under a limit that was lowered, a claim makes room only for itself.
  const size_t limit = std::max(room_->limit_.load(), room_->used_);
  while (counted > counted_ && room_->used_ + (counted - counted_) > limit) {
    Claim* victim = room_->victim_for(*this, counted - counted_);
    if (victim == nullptr) return false;
    room_->count(*victim, 0);
    victim->lost_ = true;
    if (victim->on_loss_) victim->on_loss_();
  }
  room_->count(*this, counted);
  amount_ = amount;
  return true;
}

void Room::Claim::release() { static_cast<void>(resize(0)); }

size_t Room::used() const {
  const std::lock_guard lock(mutex_);
  return used_;
}

void Room::count(Claim& claim, size_t amount) {
  Holder& holder = holders_[claim.share_.tenant];
  holder.weight = claim.share_.weight;
  holder.amount += amount - claim.counted_;
  used_ += amount - claim.counted_;
  claim.counted_ = amount;
  if (amount > 0) {
    holder.claims.insert(&claim);
    return;
  }
  holder.claims.erase(&claim);
  if (holder.claims.empty()) holders_.erase(claim.share_.tenant);
}

Room::Claim* Room::victim_for(const Claim& claim, size_t more) {
  const auto own = holders_.find(claim.share_.tenant);
  double most =
      static_cast<double>(more + (own == holders_.end() ? 0 : own->second.amount)) / claim.share_.weight;
  const Holder* fullest = nullptr;
  for (const auto& [tenant, holder] : holders_) {
    const double held = static_cast<double>(holder.amount) / holder.weight;
    if (held <= most || tenant == claim.share_.tenant) continue;
    most = held;
    fullest = &holder;
  }
  if (fullest == nullptr) return nullptr;
  return *std::ranges::max_element(fullest->claims, {}, [](const Claim* each) {
    return std::pair(each->expendability.load(), each->counted_);
  });
}

}  // namespace troupe::http
