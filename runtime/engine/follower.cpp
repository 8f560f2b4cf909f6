// A shard that doesn't lead has no scheduler and no page table: it runs the leader's plans, and puts its
// parts of the adapters where the leader says.

#include <cstring>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "runtime/engine/engine.h"
#include "runtime/group/messages.h"

namespace troupe {
namespace {

using group::kLeader;

class Follower {
 public:
  Follower(ModelShard& device, const GroupLinks& links)
      : device_(device), backend_(device.backend()), links_(links) {}

  void join() {
    group::send_value(*links_.steps, kLeader,
                      group::Greeting{device_.limits(), device_.plan().page_bytes, device_.plan().pages,
                                      backend_.asynchronous()});
    group::send_value(*links_.packs, kLeader, std::byte{});  // a link connects on its first use
    backend_.join_group(group::peers_over(links_.steps, device_.options().shard));
  }

  void run_step() {
    links_.steps->await_leader();
    const auto order = group::receive_value<group::StepOrder>(*links_.steps, kLeader);
    if (order == group::StepOrder::apply_masks) {
      const std::vector<kernels::MaskWord> masks = group::receive_masks(*links_.steps);
      const std::lock_guard lock(mutex_);
      return backend_.apply_masks(masks);
    }
    if (order == group::StepOrder::collect) {
      const std::lock_guard lock(mutex_);
      backend_.collect();
      return;
    }
    kernels::StepPlan plan = group::receive_plan(*links_.steps);
    const std::lock_guard lock(mutex_);
    for (kernels::AdapterSegment& segment : plan.segments)
      segment.directory = &directories_.at(plan.pages.at(segment.first_page));
    device_.submit(plan);
  }

  void take_pack() {
    Link& link = *links_.packs;
    link.await_leader();
    const auto heading = group::receive_value<group::PackHeading>(link, kLeader);
    const std::vector<kernels::PageId> pages = group::receive_pages(link);
    const kernels::HostBytes tiles = backend_.allocate_host(heading.tile_bytes);
    link.receive(kLeader, {tiles.get(), heading.tile_bytes});

    kernels::PackDirectory directory{std::vector<kernels::SiteChange>(device_.architecture().shape.sites),
                                     heading.vocab};
    std::memcpy(directory.sites.data(), tiles.get(), directory.sites.size() * sizeof(kernels::SiteChange));
    std::unique_lock lock(mutex_);
    for (const kernels::PageId page : pages) directories_.erase(page);
    directories_[pages.front()] = std::move(directory);
    const uint64_t copy = device_.start_copy({tiles.get(), heading.tile_bytes}, pages);
    while (backend_.finished_copies() < copy) {
      lock.unlock();
      pause_for_copy();
      lock.lock();
    }
    lock.unlock();
    group::send_value(link, kLeader, std::byte{});
  }

 private:
  ModelShard& device_;
  kernels::Backend& backend_;
  const GroupLinks& links_;
  std::mutex mutex_;  // guards the device and the directories
  std::unordered_map<kernels::PageId, kernels::PackDirectory> directories_;  // by the adapter's first page
};

}  // namespace

void follow(ModelShard& device, const GroupLinks& links) {
  Follower follower(device, links);
  std::once_flag failed;
  std::exception_ptr first_failure;
  const auto until_broken = [&](const auto& work) {
    try {
      work();
    } catch (const std::exception& error) {
      std::call_once(failed, [&] { first_failure = std::current_exception(); });
      break_group(device, links, error.what());
    }
  };

  std::thread packs;
  until_broken([&] {
    follower.join();
    packs = std::thread([&] {
      until_broken([&] {
        while (true) follower.take_pack();
      });
    });
    while (true) follower.run_step();
  });
  if (packs.joinable()) packs.join();
  std::rethrow_exception(first_failure);
}

void break_group(ModelShard& device, const GroupLinks& links, const std::string& cause) {
  links.steps->abort(cause);
  links.packs->abort(cause);
  device.backend().abort_group();
}

}  // namespace troupe
