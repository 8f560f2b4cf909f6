#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "cluster/http/transport/exchange.h"

namespace troupe::http {

// One call's tasks, in order. They get the loop for a moment at a time, so a call that has a flood of them
// delays only itself. Any thread may post.
class Inbox : public std::enable_shared_from_this<Inbox> {
 public:
  // Beyond `capacity`, all tasks are dropped and `on_overflow` runs in their place.
  Inbox(std::shared_ptr<Loop> loop, size_t capacity, Task on_overflow)
      : loop_(std::move(loop)), capacity_(capacity), on_overflow_(std::move(on_overflow)) {}

  void post(Task task);
  // No task begins between these two. Only on the loop.
  void pause() { paused_ = true; }
  void resume();
  // From now on its turns give way to other calls' first tasks. Any thread may call it.
  void give_way() { gives_way_ = true; }

 private:
  void schedule();
  void ask_for_turn();
  void take_turn();

  const std::shared_ptr<Loop> loop_;
  const size_t capacity_;
  const Task on_overflow_;
  std::mutex mutex_;
  std::deque<Task> tasks_;
  bool scheduled_ = false;
  bool overflowed_ = false;
  bool paused_ = false;
  std::atomic<bool> gives_way_ = false;
};

}  // namespace troupe::http
