#pragma once

#include <functional>
#include <memory>

namespace troupe {

using Task = std::function<void()>;

// Runs tasks for its owner. Any thread may post, and what arrives after the executor's end is dropped.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual void post(Task task) = 0;
};

// For work that blocks. Tasks begin in order, and must not throw. Destroying it stops it.
class Threads : public Executor {
 public:
  // Both wait for the running tasks, except the one that calls them. stop() drops the queued tasks, and
  // finish() runs them.
  virtual void stop() = 0;
  virtual void finish() = 0;
};

std::unique_ptr<Threads> start_threads(int count);

}  // namespace troupe
