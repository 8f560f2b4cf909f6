#include "runtime/engine/engine_thread.h"

#include <pthread.h>

namespace troupe {

EngineThread::EngineThread(std::unique_ptr<Engine> engine, Listener listener)
    : engine_(std::move(engine)), listener_(std::move(listener)), thread_([this] { run(); }) {}

EngineThread::~EngineThread() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void EngineThread::post(std::function<void(Engine&)> command) {
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
  }
  wake_.notify_one();
}

EngineThread::Clock::duration EngineThread::time_in_step() const {
  const std::lock_guard lock(mutex_);
  return step_began_ ? Clock::now() - *step_began_ : Clock::duration::zero();
}

void EngineThread::run() try {
  pthread_setname_np(pthread_self(), "engine");
  while (true) {
    std::vector<std::function<void(Engine&)>> commands;
    {
      std::unique_lock lock(mutex_);
      step_began_.reset();
      wake_.wait(lock, [&] { return stopping_ || !commands_.empty() || engine_->busy(); });
      if (stopping_) return;
      commands.swap(commands_);
      step_began_ = Clock::now();
    }
    for (const auto& command : commands) command(*engine_);
    commands.clear();  // they may hold packs
    if (!engine_->busy()) continue;
    EngineEvents events = engine_->step();
    if (!events.empty() || !engine_->busy()) listener_.on_events(std::move(events), engine_->stats());
  }
} catch (const std::exception& error) {
  listener_.on_failure(error.what());
}

}  // namespace troupe
