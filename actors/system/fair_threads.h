#pragma once

#include "actors/system/actor.h"
#include "actors/system/errands.h"
#include "runtime/policy/fair_queue.h"

namespace troupe {

// Threads that tenants share by their weights, and by the time that their jobs take. A job can't be
// interrupted, so one tenant may use all threads but one, and one slow kind of its jobs all but two. Part of
// an actor.
class FairThreads {
 public:
  struct Job {
    ErrandPointer errand = std::make_shared<Errand>();
    std::string slow_kind;  // empty for a quick job. Each kind waits in a line of its own.
    Seconds expected{0.01};
    size_t bytes = 0;  // that it holds while it waits
  };

  FairThreads(const Actor& owner, int count)
      : owner_(owner), count_(count), threads_(owner.start_threads(count)) {}

  // As Actor::offload. If the errand is dropped before its turn, `done` gets a failure and `work` doesn't
  // run.
  template <class T>
  void run(const Job& job, std::function<T()> work, Callback<T> done) {
    add(job, [this, work = std::move(work), done = std::move(done)](const Task& release) mutable {
      if (!release) return done(Failure{FailureKind::unavailable, kNobodyWaits});
      owner_.offload<T>(*threads_, std::move(work), [release, done = std::move(done)](Result<T> result) {
        release();
        done(std::move(result));
      });
    });
  }

  // The bytes that wait in the line that this job would join, and in all lines of its tenant.
  std::pair<size_t, size_t> waiting_bytes(const Job& job) const;

 private:
  // `release` gives the thread back. It is empty if the job is dropped.
  using Begin = std::function<void(const Task& release)>;
  struct Waiting {
    Job job;
    uint64_t arrival = 0;
    Begin begin;
  };

  struct Line {
    size_t jobs = 0;
    size_t bytes = 0;
  };

  Share line_of(const Job& job) const;
  void leave_line(const Job& job);
  void add(Job job, Begin begin);
  bool may_begin(const Job& job) const;
  void begin_jobs();
  void begin(Waiting& waiting);

  const Actor& owner_;
  const int count_;
  FairQueue<Waiting> waiting_;
  std::map<std::string, std::map<std::string, Line>> lines_;  // by tenant and kind; none is empty
  std::map<uint64_t, Job> running_;                           // by arrival
  uint64_t arrivals_ = 0;
  const std::unique_ptr<Threads> threads_;
};

}  // namespace troupe
