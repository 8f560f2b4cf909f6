#include "runtime/etcd/election.h"

#include <algorithm>

namespace troupe::etcd {

State Election::look() {
  if (lease_ == 0 || !etcd_->renew_lease(lease_)) lease_ = etcd_->grant_lease(kLeaseLife);
  State state = read_state(*etcd_);
  if (std::ranges::count(state.heads, own_.peer, &HeadCard::peer) == 0)
    etcd_->change({.puts = {{own_.key(), own_.text(), lease_}}});
  return state;
}

Term Election::campaign(const State& seen, int known_epoch) {
  Term term{std::max(seen.last_epoch, known_epoch) + 1, own_.peer};
  const bool won =
      etcd_->change({.conditions = {{kLeaderKey},
                                    {kEpochKey, seen.last_epoch == 0 ? "" : std::to_string(seen.last_epoch)},
                                    {kTipKey, seen.tip.text()}},
                     .puts = {{kLeaderKey, term.text(), lease_}, {kEpochKey, std::to_string(term.epoch)}}});
  if (!won) return {};
  return term;
}

void Election::resign(const Term& term) {
  etcd_->change({.conditions = {{kLeaderKey, term.text()}}, .deletions = {Span::of(kLeaderKey)}});
}

}  // namespace troupe::etcd
