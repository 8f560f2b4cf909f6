#pragma once

#include <exception>
#include <mutex>

#include "kernels/step.h"
#include "runtime/adapter/pack.h"
#include "runtime/common/executor.h"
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

  void cut(std::string content, std::shared_ptr<const Pack> whole);
  std::vector<Cut> take_cut();
  bool cutting() const { return cutting_ > 0; }

  // Brings each follower its part of the pack, into the same pages as on the leader.
  void deliver(std::shared_ptr<const Pack> pack, std::vector<kernels::PageId> pages);
  // How many packs every follower has had in its pool.
  uint64_t delivered();

 private:
  void post(Task job);
  std::unique_lock<std::mutex> lock_unless_failed();
  void run(const Task& job);

  const Architecture& architecture_;
  std::vector<Sharding> shardings_;
  std::shared_ptr<Link> link_;
  HostAllocator allocate_;
  size_t cutting_ = 0;

  std::mutex mutex_;  // guards the three below
  std::vector<Cut> cut_;
  uint64_t delivered_ = 0;
  std::exception_ptr failure_;

  const std::unique_ptr<Threads> thread_ = start_threads(1);  // last, so that it stops first
};

}  // namespace troupe::group
