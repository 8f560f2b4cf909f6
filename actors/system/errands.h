#pragma once

#include <map>
#include <memory>

#include "actors/protocol/messages.h"
#include "runtime/policy/share.h"

namespace troupe {

// Whom a piece of work is for, and whether they still wait for it. Only its actor may look into it.
struct Errand {
  client::Caller caller;
  std::string peer;
  bool dropped = false;
  bool reached_head = false;  // which must then hear if it is dropped

  Share share() const { return {caller.tenant, caller.weight > 0 ? caller.weight : 1}; }
};
using ErrandPointer = std::shared_ptr<Errand>;

// Why the work for a dropped errand fails.
inline constexpr char kNobodyWaits[] = "nobody waits for this any more";

// An errand that goes on when its caller leaves, since no Errands knows of it.
inline ErrandPointer lasting_errand(client::Caller caller) {
  return std::make_shared<Errand>(Errand{std::move(caller)});
}

// An actor's errands, each for as long as any work refers to it.
class Errands {
 public:
  ErrandPointer open(const std::string& peer, client::Caller caller) {
    auto errand = std::make_shared<Errand>(Errand{std::move(caller), peer});
    open_.emplace(errand->caller.call, errand);
    return errand;
  }

  // Both return the errands that they have dropped.
  std::vector<ErrandPointer> drop_call(const std::string& peer, uint64_t call) {
    return drop(peer, open_.lower_bound(call), open_.upper_bound(call));
  }
  std::vector<ErrandPointer> drop_all(const std::string& peer) {
    return drop(peer, open_.begin(), open_.end());
  }

  // Call it now and then.
  void tidy() {
    std::erase_if(open_, [](const auto& each) { return each.second.expired(); });
  }

 private:
  using ByCall = std::multimap<uint64_t, std::weak_ptr<Errand>>;

  static std::vector<ErrandPointer> drop(const std::string& peer, ByCall::iterator each,
                                         ByCall::iterator end) {
    std::vector<ErrandPointer> dropped;
    for (; each != end; ++each) {
      const ErrandPointer errand = each->second.lock();
      if (errand && errand->peer == peer && !std::exchange(errand->dropped, true)) dropped.push_back(errand);
    }
    return dropped;
  }

  ByCall open_;
};

}  // namespace troupe
