#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/engine/engine.h"

namespace troupe {

// Steps an engine on a thread of its own. Any thread may call it, and no call waits for a step.
class EngineThread {
 public:
  using Clock = std::chrono::steady_clock;

  // Called on the engine's thread; they must not block.
  struct Listener {
    // After each step that had news or left the engine idle, with the figures as they then stand.
    std::function<void(EngineEvents, const EngineStats&)> on_events;
    // The device failed. Nothing follows.
    std::function<void(const std::string& cause)> on_failure;
  };

  EngineThread(std::unique_ptr<Engine> engine, Listener listener);
  ~EngineThread();

  // Runs `command` on the engine's thread before the next step, in the order of posting.
  void post(std::function<void(Engine&)> command);
  const ModelShard& device() const { return engine_->device(); }
  // For a watchdog: how long the present step has run; zero between steps.
  Clock::duration time_in_step() const;

 private:
  void run();

  std::unique_ptr<Engine> engine_;
  Listener listener_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::function<void(Engine&)>> commands_;
  std::optional<Clock::time_point> step_began_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace troupe
