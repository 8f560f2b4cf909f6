#pragma once

#include <mutex>

#include "runtime/etcd/state.h"
#include "runtime/store/catalogue.h"

namespace troupe::etcd {

// The journal of a head's catalogue. A change passes only while that head leads, and only once etcd has it.
// Any thread may call it.
class Fence final : public Journal {
 public:
  explicit Fence(std::shared_ptr<Client> etcd) : etcd_(std::move(etcd)) {}

  // As the head begins to lead, with its copy at that tip.
  void begin(const Tip& tip);
  void open(const Term& term);
  // Changes then fail at once, for that cause.
  void close(const std::string& cause);
  // Whether etcd, which has come to that tip, may hold a change that the copy lacks. One that timed out can.
  bool has_missed(const Tip& tip) const;

  void append(Database& database, const std::string& changes) override;

 private:
  const std::shared_ptr<Client> etcd_;
  mutable std::mutex mutex_;
  Term term_;
  std::string closed_because_ = "this head does not lead";
  Tip reached_;  // with the change that is under way
};

}  // namespace troupe::etcd
