#include "runtime/engine/engine_thread.h"

#include <utility>

namespace troupe {

EngineThread::EngineThread(std::unique_ptr<Engine> engine, Listener listener, std::unique_ptr<Threads> thread,
                           std::function<Clock::time_point()> now)
    : engine_(std::move(engine)),
      listener_(std::move(listener)),
      now_(std::move(now)),
      thread_(std::move(thread)) {}

void EngineThread::post(std::function<void(Engine&)> command) {
  const std::lock_guard lock(mutex_);
  commands_.push_back(std::move(command));
  if (!std::exchange(turn_due_, true)) thread_->post([this] { take_turn(); });
}

EngineThread::Clock::duration EngineThread::time_in_step() const {
  const std::lock_guard lock(mutex_);
  return step_began_ ? now_() - *step_began_ : Clock::duration::zero();
}

void EngineThread::take_turn() try {
  std::unique_lock lock(mutex_);
  std::vector<std::function<void(Engine&)>> commands = std::exchange(commands_, {});
  step_began_ = now_();
  lock.unlock();

  for (const auto& command : commands) command(*engine_);
  commands.clear();  // they may hold packs
  if (engine_->busy()) {
    EngineEvents events = engine_->step();
    if (!events.empty() || !engine_->busy()) listener_.on_events(std::move(events), engine_->stats());
  }

  lock.lock();
  step_began_.reset();
  turn_due_ = !commands_.empty() || engine_->busy();
  if (turn_due_) thread_->post([this] { take_turn(); });
} catch (const std::exception& error) {
  listener_.on_failure(error.what());
}

}  // namespace troupe
