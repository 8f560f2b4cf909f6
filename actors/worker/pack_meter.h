#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "actors/protocol/local.h"
#include "actors/system/mailbox.h"
#include "runtime/adapter/pack.h"

namespace troupe {

// Counts packs for as long as they are in memory. One that the cache has evicted may still wait for an
// engine's pages, or be on its way to a peer.
class PackMeter {
 public:
  uint64_t bytes() const { return *bytes_; }

  // Gives the pointer to use from now on. When its last copy goes, on any thread, `owner` runs `freed`.
  wire::PackPointer count(wire::PackPointer pack, std::weak_ptr<Mailbox> owner, Task freed) {
    *bytes_ += pack->bytes.size();
    const Pack* address = pack.get();
    return {address, [pack = std::move(pack), total = bytes_, owner = std::move(owner),
                      freed = std::move(freed)](const Pack*) mutable {
              const size_t size = pack->bytes.size();
              pack.reset();
              *total -= size;
              if (const auto mailbox = owner.lock()) mailbox->post(freed);
            }};
  }

 private:
  std::shared_ptr<std::atomic<uint64_t>> bytes_ = std::make_shared<std::atomic<uint64_t>>();
};

}  // namespace troupe
