#include "kernels/cpu/thread_pool.h"

#include <pthread.h>

#include <bit>
#include <chrono>
#include <utility>

#include "kernels/cpu/mapping.h"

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

ThreadPool::ThreadPool(int threads, Seating seating)
    : seating_(std::move(seating)), shares_(threads), open_(divide_up(threads, 64)) {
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
  // A bit is set before its share can be claimed, and cleared before its last task ends. None outlives its
  // job.
  for (size_t word = 0; word < open_.size(); ++word) {
    uint64_t bits = 0;
    for (size_t thread = word * 64; thread < std::min(word * 64 + 64, shares_.size()); ++thread) {
      bits |= uint64_t{boundary(thread) < boundary(thread + 1)} << thread % 64;
    }
    open_[word].bits.store(bits, std::memory_order_relaxed);
  }
  for (size_t thread = 0; thread < shares_.size(); ++thread) {
    shares_[thread].unclaimed.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  ++jobs_started_;
  for_job_.wake();
  work(0);
  for_finish_.wait([&] { return unfinished_ == 0; });
}

size_t ThreadPool::work_on(size_t share, bool own) {
  size_t finished = 0;
  std::atomic<Range>& unclaimed = shares_[share].unclaimed;
  for (Range range = unclaimed; range.begin < range.end;) {
    const Range rest = own ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
    if (!unclaimed.compare_exchange_weak(range, rest)) continue;
    if (rest.begin == rest.end) open_[share / 64].bits &= ~(uint64_t{1} << share % 64);
    job_.call(job_.state, own ? range.begin : rest.end);
    ++finished;
    range = rest;
  }
  return finished;
}

void ThreadPool::work(size_t thread) {
  size_t finished = work_on(thread, true);
  // The next threads come first. They are likely on the same socket, and thieves don't all meet at one share.
  const int from = static_cast<int>(thread % 64);
  for (size_t turn = 0; turn < open_.size(); ++turn) {
    const size_t word = (thread / 64 + turn) % open_.size();
    uint64_t unvisited = ~uint64_t{0};
    for (uint64_t open = open_[word].bits; open != 0; open = open_[word].bits & unvisited) {
      const int bit = (std::countr_zero(std::rotr(open, from)) + from) % 64;
      unvisited &= ~(uint64_t{1} << bit);
      finished += work_on(word * 64 + bit, false);
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) for_finish_.wake();
}

void ThreadPool::help(size_t thread) {
  const Seating::Seated seated(seating_, static_cast<int>(thread));
  for (uint64_t seen = 0;;) {
    for_job_.wait([&] { return jobs_started_ != seen; });
    seen = jobs_started_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace troupe::kernels::cpu
