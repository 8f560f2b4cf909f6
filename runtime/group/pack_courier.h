#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "kernels/step.h"
#include "runtime/adapter/pack.h"
#include "runtime/common/link.h"
#include "runtime/model/sharding.h"

namespace troupe::group {

// A leader's thread that cuts packs into the shards' parts and brings the followers theirs.
// The engine's thread calls it, and no call waits. Each rethrows what stopped the courier.
class PackCourier {
 public:
  struct Cut {
    std::string content;
    std::shared_ptr<const Pack> pack;  // the leader's part, with the others'
  };

  PackCourier(const Architecture& architecture, int shards, std::shared_ptr<Link> link,
              HostAllocator allocate);
  ~PackCourier();

  void cut(std::string content, std::shared_ptr<const Pack> whole);
  std::vector<Cut> take_cut();
  bool cutting() const { return cutting_ > 0; }

  // Brings each follower its part of the pack, into the same pages as on the leader.
  void deliver(std::shared_ptr<const Pack> pack, std::vector<kernels::PageId> pages);
  // How many packs every follower has had in its pool.
  uint64_t delivered();

 private:
  void post(std::function<void()> job);
  std::unique_lock<std::mutex> lock_unless_failed();
  void run();

  const Architecture& architecture_;
  std::vector<Sharding> shardings_;
  std::shared_ptr<Link> link_;
  HostAllocator allocate_;
  size_t cutting_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> jobs_;
  std::vector<Cut> cut_;
  uint64_t delivered_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace troupe::group
