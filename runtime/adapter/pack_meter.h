#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "runtime/adapter/pack.h"
#include "runtime/common/executor.h"

namespace troupe {

using PackPointer = std::shared_ptr<const Pack>;

// Counts packs for as long as they are in memory. One that a cache has evicted may still wait for an
// engine's pages, or be on its way to a peer.
class PackMeter {
 public:
  uint64_t bytes() const { return *bytes_; }

  // Gives the pointer to use from now on. When its last copy goes, on any thread, `owner` runs `freed`.
  PackPointer count(PackPointer pack, std::weak_ptr<Executor> owner, Task freed) {
    *bytes_ += pack->bytes.size();
    const Pack* address = pack.get();
    return {address, [pack = std::move(pack), total = bytes_, owner = std::move(owner),
                      freed = std::move(freed)](const Pack*) mutable {
              const size_t size = pack->bytes.size();
              pack.reset();
              *total -= size;
              if (const auto executor = owner.lock()) executor->post(freed);
            }};
  }

 private:
  std::shared_ptr<std::atomic<uint64_t>> bytes_ = std::make_shared<std::atomic<uint64_t>>();
};

}  // namespace troupe
