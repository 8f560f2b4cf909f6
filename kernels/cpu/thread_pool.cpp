#include "kernels/cpu/thread_pool.h"

#include <pthread.h>

#include <chrono>

namespace troupe::kernels::cpu {
namespace {

// Longer than the gaps within a step, far shorter than a time slice.
constexpr std::chrono::microseconds kSpinTime{100};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void ThreadPool::WaitingRoom::wait(const Ready& ready) {
  if (ready()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 32; ++spin) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::WaitingRoom::wake() {
  if (sleepers_ == 0) return;
  { const std::lock_guard between_check_and_sleep(mutex_); }
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread] { help(thread); });
    pthread_setname_np(helpers_.back().native_handle(), "troupe-cpu");
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++jobs_started_;
  for_job_.wake();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::share(size_t count, Job job) {
  job_ = job;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](size_t thread) { return static_cast<uint32_t>(count * thread / shares_.size()); };
  for (size_t thread = 0; thread < shares_.size(); ++thread) {
    shares_[thread].unclaimed.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  ++jobs_started_;
  for_job_.wake();
  work(0);
  for_finish_.wait([&] { return unfinished_ == 0; });
}

void ThreadPool::work(size_t thread) {
  size_t finished = 0;
  for (size_t turn = 0; turn < shares_.size(); ++turn) {
    std::atomic<Range>& unclaimed = shares_[(thread + turn) % shares_.size()].unclaimed;
    const bool own = turn == 0;
    for (Range range = unclaimed; range.begin < range.end;) {
      const Range rest = own ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
      if (!unclaimed.compare_exchange_weak(range, rest)) continue;
      job_.call(job_.state, own ? range.begin : rest.end);
      ++finished;
      range = rest;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) for_finish_.wake();
}

void ThreadPool::help(size_t thread) {
  for (uint64_t seen = 0;;) {
    for_job_.wait([&] { return jobs_started_ != seen; });
    seen = jobs_started_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace troupe::kernels::cpu
