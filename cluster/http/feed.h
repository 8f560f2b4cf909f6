#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "troupe/error.h"

namespace troupe::http {

// However many ask at once, the cluster gets one question at a time. Nobody gets an answer that is older than
// their own question. Any thread may call it.
template <class T>
class Feed : public std::enable_shared_from_this<Feed<T>> {
 public:
  using Source = std::function<void(client::Callback<T>)>;

  explicit Feed(Source source) : source_(std::move(source)) {}

  void ask(client::Callback<T> done) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(done));
    if (!asking_) begin_round();
  }

  // The source is not called again.
  void detach() {
    const std::lock_guard lock(mutex_);
    source_ = nullptr;
  }

 private:
  void begin_round() {
    asking_ = source_ && !waiting_.empty();
    if (!asking_) return;
    source_([self = this->shared_from_this(),
             round = std::exchange(waiting_, {})](const client::Result<T>& answer) {
      for (const auto& done : round) done(answer);
      const std::lock_guard lock(self->mutex_);
      self->begin_round();
    });
  }

  std::recursive_mutex mutex_;  // a client that can't ask may answer within the call
  Source source_;
  bool asking_ = false;
  std::vector<client::Callback<T>> waiting_;
};

}  // namespace troupe::http
