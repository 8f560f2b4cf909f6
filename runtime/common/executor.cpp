#include "runtime/common/executor.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

namespace troupe {
namespace {

struct TaskQueue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;
  bool closed = false;

  // Empty at the end.
  Task take() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return closed || !tasks.empty(); });
    if (tasks.empty()) return {};
    Task task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }
};

class SystemThreads final : public Threads {
 public:
  explicit SystemThreads(int count) {
    for (int i = 0; i < count; ++i) {
      threads_.emplace_back([queue = queue_] {
        while (const Task task = queue->take()) task();
      });
    }
  }

  ~SystemThreads() override { stop(); }

  void post(Task task) override {
    const std::lock_guard lock(queue_->mutex);
    if (queue_->closed) return;
    queue_->tasks.push_back(std::move(task));
    queue_->changed.notify_one();
  }

  void stop() override {
    std::deque<Task> dropped;
    {
      const std::lock_guard lock(queue_->mutex);
      queue_->closed = true;
      dropped.swap(queue_->tasks);
    }
    finish();
  }

  void finish() override {
    {
      const std::lock_guard lock(queue_->mutex);
      queue_->closed = true;
      queue_->changed.notify_all();
    }
    for (std::thread& thread : threads_) {
      if (thread.get_id() == std::this_thread::get_id()) {
        thread.detach();
      } else {
        thread.join();
      }
    }
    threads_.clear();
  }

 private:
  const std::shared_ptr<TaskQueue> queue_ = std::make_shared<TaskQueue>();  // outlives a detached thread
  std::vector<std::thread> threads_;
};

}  // namespace

std::unique_ptr<Threads> start_threads(int count) { return std::make_unique<SystemThreads>(count); }

}  // namespace troupe
