#pragma once
// Part of server.cpp: the threads that serve connections.

#include <spdlog/spdlog.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "cluster/http/transport/connection.h"
#include "runtime/policy/fair_queue.h"

namespace troupe::http {

// An io_context and the threads that run it.
class TaskThreads {
 public:
  explicit TaskThreads(int count) : context_(count) {
    for (int i = 0; i < count; ++i) threads_.emplace_back([this] { run(); });
  }

  asio::io_context& context() { return context_; }

  void post(Task task) {
    const std::lock_guard lock(mutex_);
    if (!stopped_) asio::post(context_, std::move(task));
  }

  void post_behind(Task task) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    if (behind_.empty()) asio::post(context_, [] {});  // wakes the thread
    behind_.push_back(std::move(task));
  }

  // Returns when the work already begun is done.
  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopped_ = true;
    }
    work_.reset();
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
  }

 private:
  void run() {
    for (;;) {
      try {
        while (run_behind()) run_ready();
        if (context_.stopped()) return;
        context_.run_one();
      } catch (const std::exception& error) {
        spdlog::error("an HTTP handler failed: {}", error.what());
      }
    }
  }

  // Each of these two has the thread for a moment at most, so that neither starves the other.

  void run_ready() {
    for (const auto end = Clock::now() + kReadyTime; context_.poll_one() > 0 && Clock::now() < end;) {
    }
  }

  // Returns whether any is left.
  bool run_behind() {
    for (const auto end = Clock::now() + kBehindTime;;) {
      std::unique_lock lock(mutex_);
      if (behind_.empty() || Clock::now() > end) return !behind_.empty();
      const Task task = std::move(behind_.front());
      behind_.pop_front();
      lock.unlock();
      task();
    }
  }

  static constexpr auto kReadyTime = std::chrono::milliseconds(4);
  static constexpr auto kBehindTime = std::chrono::microseconds(500);

  asio::io_context context_;
  asio::executor_work_guard<asio::io_context::executor_type> work_{context_.get_executor()};
  std::mutex mutex_;
  bool stopped_ = false;
  std::deque<Task> behind_;
  std::vector<std::thread> threads_;
};

// Tasks that wait for their tenants' turns. Any thread may use it.
class FairTasks {
 public:
  // Returns whether it is the only one.
  bool add(const Share& share, int64_t rank, size_t bytes, Task task) {
    const std::lock_guard lock(mutex_);
    const Queue::Place place{rank, ++arrivals_};
    queue_.add(share, place, {share, place.rank, place.arrival, std::move(task)}, static_cast<double>(bytes));
    return ++size_ == 1;
  }

  // The next, and whether others are left.
  std::pair<Task, bool> take() {
    const std::lock_guard lock(mutex_);
    auto* turn = queue_.walk().next();
    Waiting next = std::move(turn->item);
    queue_.serve(next.share, turn->cost);
    queue_.remove(next.share, {next.rank, next.arrival});
    return {std::move(next.task), --size_ > 0};
  }

  void clear() { queue_ = {}; }

 private:
  struct Waiting {
    Share share;
    int64_t rank = 0;
    uint64_t arrival = 0;
    Task task;
  };
  using Queue = FairQueue<Waiting>;

  std::mutex mutex_;
  Queue queue_;
  uint64_t arrivals_ = 0;
  size_t size_ = 0;
};

struct EventLoop final : Loop {
  void post(Task task) override { network.post(std::move(task)); }
  void post_behind(Task task) override { network.post_behind(std::move(task)); }
  void offload(const Share& share, size_t bytes, Task task) override {
    offloaded.add(share, 0, bytes, std::move(task));
    helpers.post([this] { offloaded.take().first(); });
  }

  // Reads begin one at a time, behind what is ready, so that many long bodies don't lengthen the loop's turn.
  void pace(const Share& share, Clock::time_point began, Task read) {
    if (reads.add(share, began.time_since_epoch().count(), 1, std::move(read))) begin_next_read();
  }

  void begin_next_read() {
    post_behind([this] {
      const auto [read, more] = reads.take();
      if (more) begin_next_read();
      read();
    });
  }

  void for_each_connection(const std::function<void(OpenChannel&)>& action) {
    post([this, action] {
      const auto all = connections;  // an action may remove its connection
      for (const auto& [address, connection] : all) action(*connection);
    });
  }

  FairTasks offloaded;
  FairTasks reads;
  TaskThreads network{1};
  TaskThreads helpers{2};  // one may be busy with a huge request for seconds
  std::unordered_map<OpenChannel*, std::shared_ptr<OpenChannel>> connections;  // on `network` only
};

}  // namespace troupe::http
