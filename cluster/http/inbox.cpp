#include "cluster/http/inbox.h"

#include <utility>

namespace troupe::http {

void Inbox::post(Task task) {
  const std::lock_guard lock(mutex_);
  if (overflowed_) return;
  overflowed_ = tasks_.size() == capacity_;
  if (overflowed_) {
    tasks_ = {on_overflow_};
  } else {
    tasks_.push_back(std::move(task));
  }
  schedule();
}

void Inbox::resume() {
  paused_ = false;
  const std::lock_guard lock(mutex_);
  schedule();
}

void Inbox::schedule() {
  if (!std::exchange(scheduled_, true)) ask_for_turn();
}

void Inbox::ask_for_turn() {
  Task turn = [self = shared_from_this()] { self->take_turn(); };
  if (gives_way_) return loop_->post_behind(std::move(turn));
  loop_->post(std::move(turn));
}

void Inbox::take_turn() {
  const auto turn_ends = Clock::now() + std::chrono::milliseconds(1);
  do {
    std::unique_lock lock(mutex_);
    scheduled_ = !tasks_.empty() && !paused_;
    if (!scheduled_) return;
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  } while (Clock::now() < turn_ends);
  ask_for_turn();
}

}  // namespace troupe::http
