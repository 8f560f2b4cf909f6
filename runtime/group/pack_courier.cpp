#include "runtime/group/pack_courier.h"

#include <utility>

#include "runtime/adapter/pack_bytes.h"
#include "runtime/adapter/shard_pack.h"
#include "runtime/group/messages.h"

namespace troupe::group {

PackCourier::PackCourier(const Architecture& architecture, int shards, std::shared_ptr<Link> link,
                         HostAllocator allocate)
    : architecture_(architecture), link_(std::move(link)), allocate_(std::move(allocate)) {
  for (int shard = 0; shard < shards; ++shard)
    shardings_.push_back(shard_model(architecture, {shard, shards}));
}

void PackCourier::cut(std::string content, std::shared_ptr<const Pack> whole) {
  ++cutting_;
  post([this, content = std::move(content), whole = std::move(whole)] {
    auto own = std::make_shared<Pack>(shard_pack(*whole, architecture_, shardings_[kLeader], allocate_));
    for (size_t shard = 1; shard < shardings_.size(); ++shard) {
      own->followers.push_back(shard_pack(*whole, architecture_, shardings_[shard], allocate_plain));
    }
    // The parts keep `whole` alive, so that the node's cache goes on counting it and bounds them too.
    std::shared_ptr<const Pack> part(own.get(), [own, whole](const Pack*) {});
    const std::lock_guard lock(mutex_);
    cut_.push_back({content, std::move(part)});
  });
}

std::vector<PackCourier::Cut> PackCourier::take_cut() {
  const std::unique_lock lock = lock_unless_failed();
  cutting_ -= cut_.size();
  return std::exchange(cut_, {});
}

void PackCourier::deliver(std::shared_ptr<const Pack> pack, std::vector<kernels::PageId> pages) {
  post([this, pack = std::move(pack), pages = std::move(pages)] {
    const int shards = static_cast<int>(shardings_.size());
    for (int shard = 1; shard < shards; ++shard) {
      const Pack& part = pack->followers[shard - 1];
      send_value(*link_, shard, PackHeading{part.tiles.size(), part.directory.vocab});
      send_pages(*link_, shard, pages);
      link_->send(shard, part.tiles);
    }
    for (int shard = 1; shard < shards; ++shard) receive_value<std::byte>(*link_, shard);
    const std::lock_guard lock(mutex_);
    ++delivered_;
  });
}

uint64_t PackCourier::delivered() {
  const std::unique_lock lock = lock_unless_failed();
  return delivered_;
}

void PackCourier::post(Task job) {
  const std::unique_lock lock = lock_unless_failed();
  thread_->post([this, job = std::move(job)] { run(job); });
}

std::unique_lock<std::mutex> PackCourier::lock_unless_failed() {
  std::unique_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  return lock;
}

void PackCourier::run(const Task& job) try {
  lock_unless_failed().unlock();  // no job runs after a failure
  job();
} catch (...) {
  const std::lock_guard lock(mutex_);
  failure_ = std::current_exception();
}

}  // namespace troupe::group
