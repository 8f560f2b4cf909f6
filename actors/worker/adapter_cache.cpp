#include "actors/worker/adapter_cache.h"

#include <deque>

#include "actors/system/single_flight.h"
#include "actors/worker/direct_fetch.h"
#include "runtime/adapter/build_pack.h"
#include "runtime/adapter/pack_bytes.h"
#include "runtime/policy/fetch_queue.h"
#include "runtime/policy/lru.h"

namespace troupe {
namespace {

constexpr int kPeersToTry = 3;  // before the store
constexpr Milliseconds kLocateTime = 30s;
constexpr Milliseconds kStoreReadTime = 5min;
constexpr char kStore[] = "";  // in place of a peer, since the head may have a cache too

// A node's packs in RAM. One that is missing comes from a peer's cache, or is built from the store's content.
// Its size is asked first, since a source's offer lasts only seconds and the fetch may have to wait for room.
class AdapterCache final : public Cache {
 public:
  AdapterCache(Network& network, Transfers& transfers, CacheSettings settings)
      : Cache(network),
        transfers_(transfers),
        settings_(std::move(settings)),
        packs_(settings_.budget_bytes),
        queue_(settings_.budget_bytes) {}

  void want(WantPack wanted) override {
    if (Held* held = packs_.use(wanted.content)) {
      ++counts_.hits;
      held->name = wanted.name;
      return wanted.done(held->pack);
    }
    if (wanted.only_if_held) return wanted.done(Failure{FailureKind::not_found});
    Fetch& fetch = fetches_[wanted.content];
    fetch.name = wanted.name;
    fetch.forgotten = false;
    if (!waiters_.wait(wanted.content, std::move(wanted.done))) return;
    fetch.landing_site = wanted.landing_site;
    fetch.share = wanted.share;
    measure(wanted.content);
  }

  void on(const Sender& from, const wire::Warm& warm) {
    // One more than the fetches, so that an empty list is answered too.
    const auto left = std::make_shared<size_t>(1);
    const auto one_done = [=, this](const Result<PackPointer>&) {
      if (--*left == 0) network.answer(from, Done{});
    };
    for (const std::string& content : warm.contents.hashes) {
      if (packs_.peek(content) || fetches_.contains(content)) continue;
      ++*left;
      want({content, "", one_done});
    }
    one_done(PackPointer());
  }

  void on(const Sender& from, const wire::Measure& question) {
    network.answer(from, wire::LoadSize{must_hold(question.content).load_bytes});
  }

  void on(const Sender& from, const wire::OfferPack& question) {
    network.answer(from, ticket_for(must_hold(question.content).pack));
  }

  void on(const Sender& from, const wire::OfferTiles& question) {
    const auto describe = [this, held = must_hold(question.content)] {
      std::optional<uint64_t>& checksum = *held.tile_checksum;
      if (!checksum) checksum = checked_tile_checksum(*held.pack, settings_.architecture);
      return offer_tiles(*held.pack, *checksum, ticket_for(held.pack));
    };
    offload<wire::TileOffer>(*checker_, describe, answering<wire::TileOffer>(from));
  }

  void on(const Sender&, const wire::Demote& demote) { packs_.demote(demote.content); }

  void on(const Sender&, const wire::Forget& forget) {
    if (fetches_.contains(forget.content)) fetches_[forget.content].forgotten = true;
    if (packs_.erase(forget.content)) report({{forget.content, false}});
  }

  void on(const Sender& from, const wire::StatusQuery& query) {
    client::CacheStatus status = counts_;
    status.budget_bytes = packs_.budget();
    status.used_bytes = packs_.used();
    status.adapters_cached = std::ssize(packs_.entries());
    if (query.adapters) {
      for (const auto& entry : packs_.entries()) {
        if (wire::lists(query, entry.key))
          status.adapters.push_back({entry.key, entry.value.name, entry.weight});
      }
    }
    network.answer(from, std::move(status));
  }

  void on(const Sender&, wire::Joined) {
    std::vector<wire::Change> all;
    for (const auto& entry : packs_.entries()) all.push_back({entry.key, true});
    report(std::move(all));
  }

  void on(const Sender&, const wire::Membership& membership) {
    for (const auto& [name, member] : membership.changes) {
      peers_.erase(name);
      const bool has_cache = member && !member->workers.empty() && member->state != wire::NodeState::down;
      if (has_cache && member->peer != network.self()) peers_[name] = member->peer;
    }
  }

 private:
  struct Held {
    PackPointer pack;
    std::string name;
    uint64_t load_bytes = 0;
    // Only checker_ touches the value.
    std::shared_ptr<std::optional<uint64_t>> tile_checksum = std::make_shared<std::optional<uint64_t>>();
  };

  struct Fetch {
    std::string name;
    uint64_t load_bytes = 0;
    std::vector<std::string> tried;
    bool forgotten = false;
    std::weak_ptr<EngineThread> landing_site;
    Share share;
  };

  struct Arrival {
    PackPointer pack;
    uint64_t bytes = 0;
    std::string transport;  // empty if it came from this process
    bool direct = false;
  };

  void receive(const Sender& from, wire::ToCache& message) override { unpack(*this, from, message); }
  void end_turn() override { expect(packs_.used() <= meter_.bytes(), "each cached pack is counted"); }

  const Held& must_hold(const std::string& content) const {
    const Held* held = packs_.peek(content);
    if (!held) fail(ErrorKind::not_found, "it does not hold the adapter");
    return *held;
  }

  Ticket ticket_for(const PackPointer& pack) const {
    return transfers_.offer({pack->bytes, pack, /*carries_checksum=*/true});
  }

  void report(std::vector<wire::Change> changes) {
    if (!network.connected(wire::kHead)) return;
    network.send(wire::kHead, wire::ToScheduler(wire::CacheReport{std::move(changes)}));
  }

  // Finds the content's size. Peers are asked too, since the head may be away or the store's file damaged.
  void measure(const std::string& content) {
    std::deque<std::string> sources;
    for (const auto& [name, peer] : peers_) sources.push_back(peer);
    sources.insert(network.connected(wire::kHead) ? sources.begin() : sources.end(), kStore);
    ask_for_size(content, std::move(sources), {});
  }

  void ask_for_size(const std::string& content, std::deque<std::string> sources, const Failure& of_store) {
    if (sources.empty()) return give_up(content, of_store);
    const std::string source = std::move(sources.front());
    sources.pop_front();
    const auto answered = [=, this](Result<wire::LoadSize> size) {
      if (!size.ok()) return ask_for_size(content, sources, source == kStore ? size.failure() : of_store);
      fetches_.at(content).load_bytes = size.value().bytes;
      queue_.add(content, size.value().bytes, fetches_.at(content).share);
      start_fetches();
    };
    const wire::Measure question{content};
    if (source == kStore)
      return ask<wire::LoadSize>(wire::kHead, wire::ToStore(question), kStoreReadTime, answered);
    ask<wire::LoadSize>(source, wire::ToCache(question), kQuickAnswer, answered);
  }

  void start_fetches() {
    for (;;) {
      make_room();
      const std::optional<std::string> content = queue_.begin_next(meter_.bytes());
      if (!content) return;
      choose_source(*content);
    }
  }

  // A pack that is in use is evicted too, or hits on it could keep a fetch waiting for ever.
  void make_room() {
    std::vector<wire::Change> changes;
    while (queue_.needs_room(meter_.bytes()) && !packs_.entries().empty()) {
      changes.push_back({packs_.entries().back().key, false});
      packs_.erase(changes.back().content);
    }
    if (!changes.empty()) report(std::move(changes));
  }

  void choose_source(const std::string& content) {
    const std::vector<std::string>& tried = fetches_.at(content).tried;
    if (!network.connected(wire::kHead)) {
      // Nobody knows where it is, so ask around.
      for (const auto& [name, peer] : peers_) {
        if (!std::ranges::count(tried, peer)) return fetch_from_peer(content, peer);
      }
      return fetch_from_store(content);
    }
    if (tried.size() >= kPeersToTry) return fetch_from_store(content);
    ask<std::string>(wire::kHead, wire::ToScheduler(wire::Locate{content, tried}), kLocateTime,
                     [=, this](Result<std::string> peer) {
                       if (!peer.ok() && !network.connected(wire::kHead)) return choose_source(content);
                       if (peer.ok() && !peer.value().empty()) return fetch_from_peer(content, peer.value());
                       fetch_from_store(content);
                     });
  }

  static const Ticket& ticket_of(const Ticket& ticket) { return ticket; }
  static const Ticket& ticket_of(const wire::TileOffer& offer) { return offer.ticket; }

  // Gets an offer from `peer`, and has `receive` take it up off the actor.
  template <class Offer>
  void pull(const std::string& peer, wire::Body question, Milliseconds timeout,
            const std::function<Arrival(const Offer&)>& receive, const Callback<Arrival>& done) {
    ask<Offer>(peer, std::move(question), timeout, [=, this](Result<Offer> offer) {
      if (!offer.ok()) return done(offer.failure());
      if (ticket_of(offer.value()).bytes > kMaxContentBytes)
        return done(Failure{FailureKind::internal, "its ticket is too large"});
      offload<Arrival>(
          *receivers_, [receive, offer = offer.value()] { return receive(offer); }, done);
    });
  }

  // `fill` brings the pack's bytes, and returns the transport.
  Arrival receive_pack(size_t size, const std::function<std::string(std::span<std::byte>)>& fill) const {
    kernels::HostBytes storage = settings_.allocate(size);
    std::string transport = fill({storage.get(), size});
    return {std::make_shared<Pack>(open_pack(std::move(storage), size, settings_.architecture)), size,
            std::move(transport)};
  }

  void fetch_from_peer(const std::string& content, const std::string& peer) {
    const auto done = [=, this](Result<Arrival> arrival) {
      if (arrival.ok()) {
        ++counts_.peer_fetches;
        counts_.direct_fetches += arrival.value().direct ? 1 : 0;
        return keep(content, std::move(arrival.value()));
      }
      Fetch& fetch = fetches_.at(content);
      if (arrival.failure().kind != FailureKind::not_found) {
        note_failure(content, arrival.failure());
        fetch.landing_site.reset();  // landing in the pool may have been the cause
      }
      fetch.tried.push_back(peer);
      choose_source(content);
    };
    const auto into_ram = [=, this](const Ticket& ticket) {
      return receive_pack(ticket.bytes,
                          [&](std::span<std::byte> ram) { return transfers_.fetch(ticket, ram, peer); });
    };
    const std::weak_ptr<EngineThread> site = fetches_.at(content).landing_site;
    if (site.expired())
      return pull<Ticket>(peer, wire::ToCache(wire::OfferPack{content}), kQuickAnswer, into_ram, done);

    const auto into_pool = [=, this](const wire::TileOffer& offer) {
      DirectFetch fetch(site.lock(), content, offer);
      if (!fetch.has_pages()) return into_ram(offer.ticket);
      Arrival arrival = receive_pack(
          offer.ticket.bytes, [&](std::span<std::byte> ram) { return fetch.run(transfers_, peer, ram); });
      arrival.direct = true;
      return arrival;
    };
    pull<wire::TileOffer>(peer, wire::ToCache(wire::OfferTiles{content}), kQuickAnswer, into_pool, done);
  }

  void fetch_from_store(const std::string& content) {
    const auto receive = [=, this](const Ticket& ticket) {
      const kernels::HostBytes bytes = allocate_plain(ticket.bytes);
      std::string transport = transfers_.fetch(ticket, std::span(bytes.get(), ticket.bytes), wire::kHead);
      const AdapterContent fetched({reinterpret_cast<const char*>(bytes.get()), ticket.bytes}, bytes);
      Pack pack = build_pack(fetched, settings_.architecture, *settings_.weights, settings_.allocate);
      return Arrival{std::make_shared<Pack>(std::move(pack)), ticket.bytes, std::move(transport)};
    };
    pull<Ticket>(wire::kHead, wire::ToStore(wire::OfferContent{content}), kStoreReadTime, receive,
                 [=, this](Result<Arrival> arrival) {
                   if (!arrival.ok()) return give_up(content, arrival.failure());
                   ++counts_.store_fetches;
                   keep(content, std::move(arrival.value()));
                 });
  }

  void note_failure(const std::string& content, const Failure& failure) {
    ++counts_.failed_fetches;
    spdlog::warn("can't fetch adapter {:.12}: {}", content, failure.message);
  }

  void give_up(const std::string& content, const Failure& failure) {
    note_failure(content, failure);
    report({{content, false}});
    finish(content, failure);
  }

  void keep(const std::string& content, Arrival arrival) {
    if (!arrival.transport.empty()) {
      counts_.bytes_fetched += arrival.bytes;
      counts_.transport = arrival.transport;
    }
    const PackPointer pack = meter_.count(std::move(arrival.pack), mailbox, [this] { start_fetches(); });
    const Fetch& fetch = fetches_.at(content);
    std::vector<wire::Change> changes;
    if (!fetch.forgotten) {
      for (const auto& evicted :
           packs_.put(content, {pack, fetch.name, fetch.load_bytes}, pack->bytes.size())) {
        changes.push_back({evicted.key, false});
      }
    }
    changes.push_back({content, packs_.peek(content) != nullptr});
    report(std::move(changes));
    finish(content, pack);
  }

  void finish(const std::string& content, const Result<PackPointer>& pack) {
    fetches_.erase(content);
    queue_.end(content);
    waiters_.finish(content, pack);
    start_fetches();
  }

  Transfers& transfers_;
  const CacheSettings settings_;
  Lru<Held> packs_;
  PackMeter meter_;
  client::CacheStatus counts_;
  std::map<std::string, std::string> peers_;  // that have a cache, by name

  std::map<std::string, Fetch> fetches_;
  FetchQueue queue_;
  SingleFlight<PackPointer> waiters_;
  const std::unique_ptr<Threads> receivers_ = start_threads(FetchQueue::kAtOnce);
  const std::unique_ptr<Threads> checker_ = start_threads(1);
};

}  // namespace

std::unique_ptr<Cache> start_adapter_cache(Network& network, Transfers& transfers, CacheSettings settings) {
  return std::make_unique<AdapterCache>(network, transfers, std::move(settings));
}

}  // namespace troupe
