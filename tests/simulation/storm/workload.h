#pragma once

#include "tests/simulation/storm/excuses.h"

namespace troupe::simulation {

// What the clients do in a storm. Each outcome is checked as it comes.
class Workload {
 public:
  Workload(Stage& stage, Excuses& excuses) : stage_(stage), excuses_(excuses) {}

  // A few requests at one front.
  void burst();
  // At that host, if it is a front.
  void request_each_name(const std::string& host);
  // Replaces, rolls back or removes it.
  void change(const std::string& name);
  void drain(const std::string& host);
  // Pauses a tenant and resumes it. Either call may fail beside a fault, so end_pause() must follow.
  void pause();
  void end_pause();
  // A client's process dies with its requests open.
  void replace_client();

  // The requests of the client within a node die with it.
  void node_ended(const std::string& host);
  // Runs the world until every call and request has ended.
  void await_quiet();

  Task after_next_change;  // runs once, as a change is acknowledged

 private:
  // A front, and whether the client is within its node, as HTTP's is. That one outlasts a freeze.
  using Caller = std::pair<std::string, bool>;

  template <class T>
  Callback<T> in_world(const std::function<void(Result<T>&)>& done);
  void changed(const std::string& name, size_t entry, const std::string& front, Instant began,
               Result<client::Adapter>& result);
  void request(const std::string& front, const std::string& name, int most_tokens);
  void ended(const std::string& front, const Answer& answer);
  void check_name(const Answer& answer, const std::string& front, const std::string& fingerprint);

  Stage& stage_;
  World& world_ = stage_.world;
  Excuses& excuses_;
  std::map<std::string, Caller> open_;  // by request
  int open_calls_ = 0;
  int requests_ = 0;
  bool has_paused_ = false;
};

}  // namespace troupe::simulation
