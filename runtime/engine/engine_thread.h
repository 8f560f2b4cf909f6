#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <vector>

#include "runtime/common/executor.h"
#include "runtime/engine/engine.h"

namespace troupe {

// Steps an engine on a thread of its own. Any thread may call it, and no call waits for a step.
class EngineThread {
 public:
  // Called on the engine's thread; they must not block.
  struct Listener {
    // After each step that had news or left the engine idle, with the figures as they then stand.
    std::function<void(EngineEvents, const EngineStats&)> on_events;
    // The device failed. Nothing follows.
    std::function<void(const std::string& cause)> on_failure;
  };
  using Clock = std::chrono::steady_clock;

  // `thread` has one thread, and `now` tells the time.
  EngineThread(std::unique_ptr<Engine> engine, Listener listener, std::unique_ptr<Threads> thread,
               std::function<Clock::time_point()> now);
  ~EngineThread() { thread_->stop(); }

  // Runs `command` on the engine's thread before the next step, in the order of posting.
  void post(std::function<void(Engine&)> command);
  const ModelShard& device() const { return engine_->device(); }
  // For a watchdog: how long the present step has run; zero between steps.
  Clock::duration time_in_step() const;

 private:
  void take_turn();

  std::unique_ptr<Engine> engine_;
  const Listener listener_;
  const std::function<Clock::time_point()> now_;
  mutable std::mutex mutex_;
  std::vector<std::function<void(Engine&)>> commands_;
  std::optional<Clock::time_point> step_began_;
  bool turn_due_ = false;  // it stays set after a failure, so that no turn follows
  const std::unique_ptr<Threads> thread_;
};

}  // namespace troupe
