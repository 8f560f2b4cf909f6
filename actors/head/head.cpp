#include "actors/head/head.h"

#include "actors/head/accounts.h"
#include "actors/head/adapter_store.h"
#include "actors/head/scheduler.h"

namespace troupe {
namespace {

// Less than what a lease has left between two renewals.
constexpr Milliseconds kLongestStandstill = 2s;

}  // namespace

HeadActors::HeadActors(Network& network, const HeadParts& parts) {
  try {
    store_ = start_adapter_store(network, parts);
    accounts_ = start_accounts(network, parts.library);
    scheduler_ = start_scheduler(network, parts.identity, parts.autoscaling, parts.elected);
  } catch (...) {
    network.close();  // before the actors that have started are destroyed
    throw;
  }
}

void HeadActors::offer_to(const HeadActors* head, const Sender& from, wire::Body& body) {
  offer(from, body, head ? head->scheduler_.get() : nullptr, "the head");
  offer(from, body, head ? head->store_.get() : nullptr, "the head");
  offer(from, body, head ? head->accounts_.get() : nullptr, "the head");
}

void HeadActors::notify(const LostPeer& lost) const {
  scheduler_->notify(lost);
  store_->notify(lost);
}

ElectedHead::ElectedHead(std::unique_ptr<Platform> platform, const client::Address& address,
                         const HeadParts& parts)
    : platform_(std::move(platform)) {
  network_.raise_epoch(parts.elected.value_or(wire::Elected{}).epoch);
  platform_->listen(address);
  head_.emplace(network_, parts);
  watched_ = platform_->now();
  watch();
  const auto deliver = [this](const Sender& from, wire::Body body) {
    if (!has_stood_still()) HeadActors::offer_to(&*head_, from, body);
  };
  const auto notify = [this](const LostPeer& lost) {
    if (lost.peer != wire::kHead) head_->notify(lost);
  };
  network_.set_routes({deliver, notify});
}

bool ElectedHead::has_stood_still() {
  if (platform_->now() - watched_.load() > kLongestStandstill) stood_still_ = true;
  return stood_still_;
}

void ElectedHead::watch() {
  const Instant now = platform_->now();
  if (has_stood_still()) return;
  watched_ = now;
  watcher_->post_after(200ms, [this] { watch(); });
}

}  // namespace troupe
