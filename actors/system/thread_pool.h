#pragma once

#include <thread>
#include <vector>

#include "actors/system/mailbox.h"

namespace troupe {

// For work that blocks. Tasks begin in order, and must not throw.
class ThreadPool final : public Mailbox {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool() override { stop(); }

  void post(Task task) override;

  // Both wait for the tasks that have begun, but for the caller's own. One drops the rest, one runs them.
  void stop();
  void finish();

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
  std::vector<std::thread> threads_;
};

}  // namespace troupe
