#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/policy/clock.h"

namespace troupe::simulation {

// The changes that clients have asked of one name, and so what a request may find under it.
class NameLedger {
 public:
  static constexpr const char* kAbsent = "";
  static constexpr const char* kAnyVersion = "?";  // of a roll-back that has not said where it led

  size_t begin(const std::string& fingerprint, Instant now) {
    changes_.push_back({fingerprint, now});
    return changes_.size() - 1;
  }
  // One that is neither acknowledged nor refused may take effect at any later time.
  void acknowledge(size_t change, const std::string& fingerprint, Instant now) {
    changes_[change] = {fingerprint, changes_[change].began, now};
  }
  void refuse(size_t change) { changes_[change].began = Instant::max(); }

  // Whether some change gave the name this content, and no later one was acknowledged before `horizon`.
  bool allows(const std::string& fingerprint, Instant horizon) const {
    Instant latest = Instant::min();  // when the last of those that surely count began
    for (const Change& change : changes_) {
      if (change.acknowledged < horizon) latest = std::max(latest, change.began);
    }
    for (const Change& change : changes_) {
      const bool gives =
          change.fingerprint == fingerprint || (change.fingerprint == kAnyVersion && fingerprint != kAbsent);
      if (gives && change.began != Instant::max() && change.acknowledged >= latest) return true;
    }
    return false;
  }

 private:
  struct Change {
    std::string fingerprint;
    Instant began;
    Instant acknowledged = Instant::max();
  };

  std::vector<Change> changes_{{kAbsent, Instant::min(), Instant::min()}};
};

}  // namespace troupe::simulation
