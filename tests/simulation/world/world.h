#pragma once

// A clock, and processes whose tasks take turns on one thread, in an order that only the seed decides.

#include <fmt/core.h>

#include <map>
#include <random>
#include <string>
#include <vector>

#include "actors/system/platform.h"

namespace troupe::simulation {

using namespace std::chrono_literals;
using Duration = Instant::duration;

// An invariant does not hold.
struct Finding : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) throw Finding(fmt::format(message, std::forward<Args>(args)...));
}

struct Process {
  std::string host;  // a node that restarts has a new process on its old host
  std::string id;
  bool alive = true;
  Instant frozen_until;
  Instant busy_until;  // its actors lag behind its network
  Gateway* gateway = nullptr;
};
using ProcessRef = std::shared_ptr<Process>;

class World {
 public:
  explicit World(uint64_t seed) : chance_(seed) {}

  Instant now() const { return now_; }
  uint64_t draw() { return chance_(); }
  int between(int least, int most) { return least + static_cast<int>(draw() % (most - least + 1)); }
  bool one_in(int times) { return draw() % times == 0; }
  Duration up_to(Duration most) { return Duration(draw() % (most.count() + 1)); }
  // Mostly short, and now and then long.
  Duration delay(Duration usual, Duration rare) { return up_to(one_in(64) ? rare : usual); }
  template <class List>
  auto& pick(List& list) {
    return *std::next(list.begin(), draw() % list.size());
  }

  ProcessRef start_process(const std::string& host);
  bool runs(const Process& process) const { return process.alive && process.frozen_until <= now_; }

  // A process's task waits while it is frozen, and is dropped if it has died. The world's own has no process.
  void schedule(Duration delay, ProcessRef process, Task task);
  void after(Duration delay, Task task) { schedule(delay, nullptr, std::move(task)); }
  void every(Duration period, const Task& task);

  // False if the time ran out first. Both throw a Finding.
  bool run_until(const std::function<bool()>& condition, Duration limit);
  void run_for(Duration time);
  // Drops all that is still to happen.
  void end();

  void note(const std::string& text);
  std::string history(size_t lines) const;
  // Of all that has happened, and when.
  uint64_t digest() const { return digest_; }

  Task check = [] {};  // after each event

 private:
  struct Event {
    Instant when;
    uint64_t serial = 0;
    ProcessRef process;
    Task task;
  };

  static bool later(const Event& a, const Event& b) {
    return std::tie(a.when, a.serial) > std::tie(b.when, b.serial);
  }
  void run_next();

  std::mt19937_64 chance_;
  Instant now_{24h};
  std::vector<Event> events_;  // a heap
  uint64_t serials_ = 0;
  uint64_t digest_ = 0;
  ProcessRef running_;
  std::vector<std::string> history_;
};

}  // namespace troupe::simulation
