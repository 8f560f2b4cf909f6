#pragma once

#include <deque>
#include <set>

#include "actors/system/actor.h"
#include "runtime/store/store.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

// Brings every named content to this head's disk, from the other heads. Part of the deputy.
class Copies {
 public:
  Copies(const Actor& owner, Transfers& transfers, Store& store);

  // The other heads, in the order in which to ask them.
  void set_sources(std::vector<std::string> peers);
  void want(const std::vector<std::string>& contents);
  // Since when it has lacked any.
  std::optional<Instant> lacking_since() const { return lacking_since_; }

  // Copies content that the leader is about to name. It then stays for kHoldTime, with or without a name.
  void hold(const std::string& content, const Callback<Done>& done);
  // The same while this head leads, for content that a request needs and its disk lacks.
  void borrow(const std::string& content);
  void lend(const std::string& content, Callback<Ticket> done);

  // A task for another thread, which deletes what has had no name for kHoldTime. The catalogue must catch up
  // between this call and the task, so that it shows the name of whatever is no longer held.
  Task prepare_to_tidy();
  // Call it while this head leads. Only then does it know all names without catching up.
  void end_old_holds();

 private:
  void fetch_more();
  void fetch_from_any(const std::string& content, std::deque<std::string> sources,
                      const Callback<ContentLease>& done);
  void fetch(const std::string& peer, wire::Body question, const std::string& content,
             const Callback<ContentLease>& done);

  const Actor& owner_;
  Transfers& transfers_;
  Store& store_;
  std::vector<std::string> sources_;
  std::set<std::string> lacking_;  // each is waiting, being fetched or unfound
  std::deque<std::string> waiting_;
  std::deque<std::string> unfound_;
  std::set<std::string> borrowing_;
  int fetching_ = 0;
  std::optional<Instant> lacking_since_;
  bool has_warned_ = false;
  std::deque<std::pair<Instant, ContentLease>> held_;
  std::map<std::string, Instant> unused_since_;  // only the tidying task touches it
  const std::unique_ptr<Threads> threads_;
};

}  // namespace troupe
