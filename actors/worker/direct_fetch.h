#pragma once

// A pack's way from a peer's RAM into a pool with no stop in this node's. Its tiles are checked on the
// device, and are read back for the node's cache while requests already use them.

#include "actors/protocol/messages.h"
#include "runtime/engine/landing.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

// True for a GPU whose memory UCX can write to, unless it is one of several shards. TROUPE_DIRECT_TRANSFERS=0
// turns this off, and 1 turns it on for the CPU too.
bool lands_directly(const ModelShard& device, const Transfers& transfers);

// Throws if the pack no longer matches its own checksum. The receiver checks that one only after requests
// have begun to use the tiles.
uint64_t checked_tile_checksum(const Pack& pack, const Architecture& architecture);

wire::TileOffer offer_tiles(const Pack& pack, uint64_t checksum, Ticket ticket);

// Both the constructor and run() block. `offer` must outlive it.
class DirectFetch {
 public:
  // `engine` may be null.
  DirectFetch(std::shared_ptr<EngineThread> engine, const std::string& content, const wire::TileOffer& offer);

  // If not, the offer's ticket is still good for a fetch into RAM.
  bool has_pages() const { return landing_.has_value(); }
  // Leaves a copy of the whole pack in `ram`, which comes from Backend::allocate_host. Returns the transport.
  std::string run(Transfers& transfers, const std::string& peer, std::span<std::byte> ram);

 private:
  const wire::TileOffer& offer_;
  std::optional<Landing> landing_;
};

}  // namespace troupe
