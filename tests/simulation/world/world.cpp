#include "tests/simulation/world/world.h"

#include <algorithm>

#include "kernels/random.h"

namespace troupe::simulation {

ProcessRef World::start_process(const std::string& host) {
  return std::make_shared<Process>(Process{host, fmt::format("{}.{}", host, ++serials_)});
}

void World::schedule(Duration delay, ProcessRef process, Task task) {
  if (process && !process->alive) return;
  events_.push_back({now_ + delay, ++serials_, std::move(process), std::move(task)});
  std::ranges::push_heap(events_, later);
}

void World::every(Duration period, const Task& task) {
  after(period, [=, this] {
    every(period, task);
    task();
  });
}

void World::run_next() {
  std::ranges::pop_heap(events_, later);
  Event event = std::move(events_.back());
  events_.pop_back();
  now_ = event.when;
  if (event.process && !runs(*event.process)) {
    // All that a process missed comes at once when it wakes, in any order.
    return schedule(event.process->frozen_until - now_ + up_to(2ms), event.process, std::move(event.task));
  }
  digest_ = kernels::mix_bits(digest_ + event.serial + now_.time_since_epoch().count());
  running_ = event.process;
  try {
    event.task();
  } catch (const Finding&) {
    throw;
  } catch (const std::exception& error) {
    throw Finding(fmt::format("{} crashed: {}", running_ ? running_->host : "the scenario", error.what()));
  }
  running_.reset();
  check();
}

bool World::run_until(const std::function<bool()>& condition, Duration limit) {
  for (const Instant end = now_ + limit; !condition(); run_next()) {
    if (!events_.empty() && events_.front().when <= end) continue;
    now_ = end;
    return false;
  }
  return true;
}

void World::run_for(Duration time) {
  run_until([] { return false; }, time);
}

void World::end() {
  // A task's destructor may schedule another.
  while (!events_.empty()) std::exchange(events_, {}).clear();
}

void World::note(const std::string& text) {
  const double seconds = Seconds(now_ - Instant(24h)).count();
  history_.push_back(fmt::format("{:9.4f} {:8} {}\n", seconds, running_ ? running_->host : "", text));
}

std::string World::history(size_t lines) const {
  std::string text;
  for (size_t i = history_.size() - std::min(lines, history_.size()); i < history_.size(); ++i)
    text += history_[i];
  return text;
}

}  // namespace troupe::simulation
