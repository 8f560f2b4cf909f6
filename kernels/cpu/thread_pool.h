#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/cpu/sockets.h"

namespace troupe::kernels::cpu {

// So many tasks keep the threads evenly busy.
inline constexpr size_t kTasksPerThread = 8;

// Runs the tasks of one job at a time on the caller's thread and on helpers.
//
// Each thread starts on a range of its own, so that it streams through memory, and then takes from the far
// end of the others'. A job thus never waits for a helper that is asleep or has no core, unless that helper
// is in the middle of a task. Idle helpers spin briefly, then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads, Seating seating = {});
  ~ThreadPool();

  size_t size() const { return shares_.size(); }
  const Seating& seating() const { return seating_; }
  // Keeps the caller to the first thread's socket while the result lives. It can't stay there for good, since
  // the threads that it starts later would inherit that.
  Seating::Seated seat_caller() const { return {seating_, 0}; }

  // Calls task(i), which must not throw, for each i below `count`. `work` is the job's rough cost in
  // multiply-adds: a small job stays on the caller's thread.
  template <class Task>
  void run(size_t count, size_t work, const Task& task) {
    if (count < 2 || work < kLeastSharedWork || helpers_.empty()) {
      for (size_t i = 0; i < count; ++i) task(i);
      return;
    }
    share(count, {&task, [](const void* state, size_t i) { (*static_cast<const Task*>(state))(i); }});
  }

 private:
  static constexpr size_t kLeastSharedWork = 150'000;  // a few microseconds

  struct Job {
    const void* state = nullptr;
    void (*call)(const void* state, size_t task) = nullptr;
  };

  // The tasks [begin, end) that nobody has claimed yet.
  struct alignas(8) Range {
    uint32_t begin = 0;
    uint32_t end = 0;
  };

  struct alignas(64) Share {
    std::atomic<Range> unclaimed;
  };

  // Where threads wait for a change to an atomic variable. Waking nobody costs no system call.
  class WaitingRoom {
   public:
    template <class Ready>
    void wait(const Ready& ready);
    void wake();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void share(size_t count, Job job);
  size_t work_on(size_t share, bool own);
  void work(size_t thread);
  void help(size_t thread);

  // A bit for each of 64 shares that may have tasks left. Idle threads read it in place of every share.
  struct alignas(64) OpenShares {
    std::atomic<uint64_t> bits;
  };

  Seating seating_;
  std::vector<Share> shares_;
  std::vector<OpenShares> open_;
  Job job_;  // read only while holding a task, which keeps it from changing
  alignas(64) std::atomic<uint64_t> jobs_started_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<size_t> unfinished_ = 0;
  alignas(64) WaitingRoom for_job_;
  WaitingRoom for_finish_;
  std::vector<std::thread> helpers_;
};

}  // namespace troupe::kernels::cpu
