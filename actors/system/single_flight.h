#pragma once

#include <map>
#include <vector>

#include "actors/protocol/failure.h"

namespace troupe {

// Lets many wait for work that is done once. For use within one actor.
template <class T>
class SingleFlight {
 public:
  // True if the caller is the first, who must do the work and call finish().
  bool wait(const std::string& key, Callback<T> done) {
    auto& waiters = waiting_[key];
    waiters.push_back(std::move(done));
    return waiters.size() == 1;
  }

  void finish(const std::string& key, const Result<T>& result) {
    const auto entry = waiting_.extract(key);
    for (const Callback<T>& done : entry.mapped()) done(result);
  }

 private:
  std::map<std::string, std::vector<Callback<T>>> waiting_;
};

}  // namespace troupe
