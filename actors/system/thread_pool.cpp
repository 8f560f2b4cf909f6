#include "actors/system/thread_pool.h"

#include <condition_variable>
#include <deque>
#include <mutex>

namespace troupe {

struct ThreadPool::Queue {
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

ThreadPool::ThreadPool(int threads) : queue_(std::make_shared<Queue>()) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([queue = queue_] {
      while (const Task task = queue->take()) task();
    });
  }
}

void ThreadPool::post(Task task) {
  const std::lock_guard lock(queue_->mutex);
  if (queue_->closed) return;
  queue_->tasks.push_back(std::move(task));
  queue_->changed.notify_one();
}

void ThreadPool::stop() {
  std::deque<Task> dropped;
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->closed = true;
    dropped.swap(queue_->tasks);
  }
  finish();
}

void ThreadPool::finish() {
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->closed = true;
    queue_->changed.notify_all();
  }
  for (std::thread& thread : threads_) {
    thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
  }
  threads_.clear();
}

}  // namespace troupe
