#include "cluster/http/status_feed.h"

#include <utility>

namespace troupe::http {

void StatusFeed::ask(const client::Client& cluster, client::Callback<client::Status> done) {
  const std::lock_guard lock(mutex_);
  cluster_ = &cluster;
  waiting_.push_back(std::move(done));
  if (!asking_) begin_round();
}

void StatusFeed::detach() {
  const std::lock_guard lock(mutex_);
  waiting_.clear();
}

void StatusFeed::begin_round() {
  asking_ = !waiting_.empty();
  if (!asking_) return;
  cluster_->status(query_, [self = shared_from_this(), round = std::exchange(waiting_, {})](
                               const client::Result<client::Status>& status) {
    for (const auto& done : round) done(status);
    const std::lock_guard lock(self->mutex_);
    self->begin_round();
  });
}

}  // namespace troupe::http
