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

  // Call it when the head begins to lead, with the tip of its copy.
  void begin(const Tip& tip);
  void open(const Term& term);
  // Changes then fail at once, for that cause.
  void close(const std::string& cause);
  // Given etcd's tip: whether it may hold a change that the copy lacks. A change that timed out is undone in
  // the copy, and may still reach etcd.
  bool has_missed(const Tip& tip) const;

  void append(Database& database, const std::string& changes) override;

 private:
  const std::shared_ptr<Client> etcd_;
  mutable std::mutex mutex_;
  Term term_;
  std::string closed_because_ = "this head does not lead";
  Tip reached_;  // the copy's tip, counting a change that is under way
};

}  // namespace troupe::etcd
