#include "runtime/etcd/fence.h"

#include "runtime/common/error.h"
#include "runtime/etcd/log.h"

namespace troupe::etcd {

void Fence::begin(const Tip& tip) {
  const std::lock_guard lock(mutex_);
  reached_ = tip;
}

void Fence::open(const Term& term) {
  const std::lock_guard lock(mutex_);
  term_ = term;
}

void Fence::close(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  term_ = {};
  closed_because_ = cause;
}

bool Fence::has_missed(const Tip& tip) const {
  const std::lock_guard lock(mutex_);
  return tip.origin != reached_.origin || tip.position > reached_.position;
}

void Fence::append(Database& database, const std::string& changes) {
  const auto failure = [](const std::string& message) {
    return Error(ErrorKind::unavailable, message, kAtFault);
  };
  const Tip before = read_tip(database), after = before.after(changes);
  write_tip(database, after);

  std::unique_lock lock(mutex_);
  const Term term = term_;
  if (term.epoch == 0)
    throw Closed(ErrorKind::unavailable, "nothing can be changed now, since " + closed_because_, kAtFault);
  reached_ = after;
  lock.unlock();

  bool appended = false;
  try {
    appended = append_to_log(*etcd_, term, before, changes);
  } catch (const Error& error) {
    begin(before);
    throw failure(
        fmt::format("etcd has not confirmed the change, which may or may not take effect: {}", error.what()));
  }
  if (appended) return;
  begin({});  // so that the head steps down, and reads the log
  throw failure("the head has lost the lead, and the change may or may not have taken effect");
}

}  // namespace troupe::etcd
