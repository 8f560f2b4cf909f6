#include "actors/worker/direct_fetch.h"

#include <cstdlib>

#include "runtime/adapter/pack_bytes.h"

namespace troupe {

bool lands_directly(const ModelShard& device, const Transfers& transfers) {
  const char* variable = std::getenv("TROUPE_DIRECT_TRANSFERS");
  const std::string_view choice = variable ? variable : "";
  if (choice == "0" || device.options().shard.count > 1) return false;
  return device.backend().direct_pages().on_gpu() ? transfers.reaches_gpu_memory() : choice == "1";
}

uint64_t checked_tile_checksum(const Pack& pack, const Architecture& architecture) {
  return kernels::tile_checksum(open_pack(pack.storage, pack.bytes.size(), architecture).tiles);
}

wire::TileOffer offer_tiles(const Pack& pack, uint64_t checksum, Ticket ticket) {
  const auto sites = std::as_bytes(std::span(pack.directory.sites));
  return {.ticket = std::move(ticket),
          .tiles_offset = pack.bytes.size() - pack.tiles.size(),
          .checksum = checksum,
          .sites = {reinterpret_cast<const char*>(sites.data()), sites.size()},
          .vocab = pack.directory.vocab,
          .invocation = pack.invocation};
}

DirectFetch::DirectFetch(std::shared_ptr<EngineThread> engine, const std::string& content,
                         const wire::TileOffer& offer)
    : offer_(offer) {
  if (!engine) return;
  if (offer.tiles_offset >= offer.ticket.bytes ||
      (offer.ticket.bytes - offer.tiles_offset) % kernels::kTileBytes != 0 ||
      offer.sites.size() != engine->device().architecture().modules.size() * sizeof(kernels::SiteChange)) {
    refuse("the offer is not of a pack for this model");
  }
  landing_.emplace(std::move(engine), content, offer.ticket.bytes - offer.tiles_offset);
  if (landing_->runs().empty() || landing_->runs().size() >= kMaxPieces) landing_.reset();
}

std::string DirectFetch::run(Transfers& transfers, const std::string& peer, std::span<std::byte> ram) {
  kernels::DirectPages& pool = landing_->pool();
  Scatter into{.pieces = {{ram.first(offer_.tiles_offset)}},
               .prepare_thread = [&pool] { pool.attach_thread(); }};
  for (const std::span<std::byte> pages : landing_->runs()) into.pieces.push_back({pages, pool.on_gpu()});
  std::string transport = transfers.fetch(offer_.ticket, std::move(into), peer);

  kernels::PackDirectory directory{.vocab = offer_.vocab};
  directory.sites.resize(offer_.sites.size() / sizeof(kernels::SiteChange));
  std::ranges::copy(offer_.sites, reinterpret_cast<char*>(directory.sites.data()));
  landing_->confirm(offer_.checksum, std::move(directory), offer_.invocation);

  pool.read(landing_->runs(), &ram[offer_.tiles_offset]);
  return transport;
}

}  // namespace troupe
