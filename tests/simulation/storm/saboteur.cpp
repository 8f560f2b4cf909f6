#include "tests/simulation/storm/saboteur.h"

#include <sqlite3.h>

namespace troupe::simulation {

Saboteur::Saboteur(Stage& stage, Excuses& excuses, Workload& work)
    : stage_(stage), excuses_(excuses), work_(work) {
  cluster_.on_stop = [this](const std::string& name) { restart_later(name); };
  cluster_.cables.transfer_fails = [this] {
    return world_.now() < transfers_fail_until_ && world_.one_in(2);
  };
  cluster_.catalogue_fails = [this](int action, std::string_view) {
    const bool counts = action == SQLITE_SELECT || action == SQLITE_INSERT || action == SQLITE_DELETE;
    return counts && disks_fail() && world_.one_in(4);
  };
}

void Saboteur::load_and_strike() {
  for (int i = world_.between(0, 3); i > 0; --i) work_.burst();
  if (world_.one_in(2)) {
    const std::string& host = stage_.any_host();
    world_.note("slows " + host);
    cluster_.hosts.at(host).process->busy_until = world_.now() + world_.up_to(4s);
  }
  world_.after(world_.up_to(300ms), [this] { strike(); });
}

void Saboteur::strike() {
  ++stage_.report.faults;
  if (stage_.elects && world_.one_in(2)) return strike_heads();
  const std::string host = stage_.any_host(),
                    other = world_.one_in(2) ? stage_.any_head() : stage_.any_host();
  const Duration time = world_.up_to(world_.one_in(3) ? 1s : 6s);
  const int kind = world_.between(0, 11);
  if (kind < 2) {
    kill(host);
  } else if (kind < 5) {
    freeze(host, time);
  } else if (kind == 5 && host != other) {
    cut(host, other, time);
  } else if (kind == 6 || kind > 9) {
    reset(host, kind == 6 ? other : stage_.any_front());
  } else if (kind == 7 && (stage_.elects || host != "head")) {
    work_.drain(host);
  } else {
    world_.note(fmt::format("{} fail for {:.3f} s", kind == 8 ? "transfers" : "the disk's calls",
                            Seconds(time).count()));
    Instant& until = kind == 8 ? transfers_fail_until_ : disk_fails_until_;
    until = std::max(until, world_.now() + time);
    excuses_.record({kind == 8 ? "transfers" : kDisks}, time);
  }
  work_beside_fault(host, time);
}

void Saboteur::strike_heads() {
  const std::string head = stage_.any_head();
  const Duration time = 2s + world_.up_to(5s);
  const int kind = world_.between(0, 7);
  if (kind < 2 && stage_.report.lost_disks > 0) {
    kill(head);
  } else if (kind < 2) {
    // The worst moment to lose a disk is just as a change is acknowledged.
    work_.after_next_change = [this] { lose_disk(stage_.any_head()); };
    work_.change(stage_.any_name());
  } else if (kind < 4) {
    freeze(head, time);
  } else if (kind < 6) {
    cut(head, SimulatedEtcd::kHost, time);
    for (const std::string& other : stage_.heads) {
      if (kind == 5 && other != head) cut(head, other, time);
    }
  } else {
    world_.note(
        fmt::format("etcd {} for {:.3f} s", kind == 6 ? "is away" : "falters", Seconds(time).count()));
    if (kind == 6) cluster_.etcd.go_away(time, world_.one_in(2));
    if (kind == 7) cluster_.etcd.falter(time);
    excuses_.record({SimulatedEtcd::kHost}, kind == 6 ? time : time + 5s);
  }
  work_beside_fault(head, time);
  world_.after(time - world_.up_to(1s), [this] { work_.change(stage_.any_name()); });
}

// Most bugs show only when something happens beside a fault, or just as it ends.
void Saboteur::work_beside_fault(const std::string& host, Duration time) {
  for (const Duration span : {time, time / 8})
    world_.after(world_.up_to(span), [this] { work_.change(stage_.any_name()); });
  world_.after(std::max<Duration>(time - 1ms, 0s), [this, host] { work_.request_each_name(host); });
}

void Saboteur::kill(const std::string& host) {
  if (!cluster_.hosts.at(host).cast) return;
  cluster_.kill(host);
  restart_later(host);
}

void Saboteur::restart_later(const std::string& host) {
  work_.node_ended(host);
  const Duration time = world_.up_to(4s);
  excuses_.record({host}, time);
  excuses_.misses_news(host, time);
  // A connect to a dead head is refused at once, so the next one soon follows.
  if (stage_.heads.contains(host) && !stage_.elects) excuses_.keep_from_head(kEveryFront, time + 500ms);
  world_.after(time, [this, host] { cluster_.start(host); });
}

void Saboteur::lose_disk(const std::string& head) {
  kill(head);
  cluster_.erase_disk(head);
  ++stage_.report.lost_disks;
}

// A frozen front is not cut off: once it wakes it can reach the head.
void Saboteur::freeze(const std::string& host, Duration time) {
  cluster_.freeze(host, time);
  excuses_.misses_news(host, time);
  excuses_.record({host}, time);
  if (stage_.heads.contains(host) && !stage_.elects) excuses_.keep_from_head(kEveryFront, time + kAftermath);
}

void Saboteur::cut(const std::string& one, const std::string& other, Duration time) {
  for (const std::string& host : {one, other}) excuses_.misses_news(host, time);
  world_.note(fmt::format("cuts {} from {} for {:.3f} s", one, other, Seconds(time).count()));
  cluster_.cables.cut(one, other, time);
  excuses_.record({one, other}, time);
  if (stage_.heads.contains(one)) excuses_.keep_from_head(other, time + kAftermath);
  if (stage_.heads.contains(other)) excuses_.keep_from_head(one, time + kAftermath);
}

void Saboteur::reset(const std::string& one, const std::string& other) {
  world_.note(fmt::format("resets the connection of {} and {}", one, other));
  cluster_.cables.reset(one, other);
  excuses_.record({one, other}, 0s);
}

}  // namespace troupe::simulation
