#pragma once

#include "tests/simulation/storm/stage.h"

namespace troupe::simulation {

// For a lost peer to be noticed, and for a connect that began during a fault to fail.
inline constexpr Duration kAftermath = 3s;
// For a lease to end, and the next leader to begin.
inline constexpr Duration kElectionTime = 5s;
// In place of a host's name.
inline constexpr char kEveryFront[] = "";
inline constexpr char kDisks[] = "disks";

// The record of a storm's faults. It decides which failures, and which old names, they excuse.
class Excuses {
 public:
  explicit Excuses(Stage& stage) : stage_(stage) {}

  // A fault that begins now. Returns its number.
  size_t record(std::set<std::string> hosts, Duration time);
  void set_end(size_t fault, Instant until) { faults_[fault].period.until = until; }
  void forget_faults() { faults_.clear(); }
  // For so long that front may fail to reach the head.
  void keep_from_head(const std::string& host, Duration time);
  // For so long the host may miss the changes of names.
  void misses_news(const std::string& host, Duration time);
  // Call it every 100 ms.
  void watch(bool disks_fail);

  // Throws unless the faults since `began` explain the failure. One fault that touches only workers, or only
  // transfers, explains nothing. One that touches a head or etcd explains only what `needs_head`.
  void explain(const std::string& what, const Failure& failure, const std::string& front, Instant began,
               bool needs_head, int own_faults = 0) const;
  // A request that began then at this front must see each change that was acknowledged before the returned
  // time. That is earlier than `began` only if the front has been cut off from the head.
  Instant horizon(const std::string& front, Instant began);

 private:
  struct Period {
    Instant from;
    Instant until;
  };

  struct Fault {
    Period period;
    std::set<std::string> hosts;
  };

  bool touches_head(const Fault& fault) const;
  bool was_cut_off(const std::string& front, Instant since);
  void note_leaders();

  Stage& stage_;
  World& world_ = stage_.world;
  std::vector<Fault> faults_;
  std::map<std::string, std::vector<Period>> cut_off_;  // when each front may not have reached the head
  std::map<std::string, Period> in_touch_;  // since when it has, and up to when it surely heard all
  std::map<std::string, Instant> misses_news_until_;
};

}  // namespace troupe::simulation
