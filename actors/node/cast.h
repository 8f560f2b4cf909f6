#pragma once

#include "actors/client/connection.h"
#include "actors/node/base_model.h"
#include "actors/system/actor.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

class Cache;
class Deputy;
class HeadActors;
class Library;

// The actors of one node, on a real platform or a simulated one. No call waits for them but the destructor.
class Cast {
 public:
  using PlatformFactory = std::function<std::unique_ptr<Platform>()>;

  // Listens. It starts one platform now, and one more for each term in which it leads.
  Cast(NodeSettings settings, PlatformFactory start_platform);
  ~Cast();

  // Opens the store, loads the weights and joins. `on_ready` hears whenever the node begins or ceases to be a
  // serving member, and of the head's refusal.
  void start(std::unique_ptr<Transfers> transfers, const BaseModel& model, const BackendFactory& make_backend,
             const Callback<bool>& on_ready);

  const NodeSettings& settings() const { return settings_; }
  Network& network() const { return *network_; }
  int port() const { return port_; }
  bool leads() const;
  // Of a head.
  Library& library() const { return *library_; }
  // Null unless it is a front.
  const std::shared_ptr<client::Connection>& connection() const { return connection_; }

 private:
  void start_head(const BaseModel& model, const HeadSettings& head, const Callback<bool>& on_ready);
  std::vector<wire::WorkerCard> start_workers(const BaseModel& model, const BackendFactory& make_backend);
  void deliver(const Sender& from, wire::Body body) const;
  void notify(const LostPeer& lost) const;

  const NodeSettings settings_;
  const PlatformFactory start_platform_;
  const std::unique_ptr<Platform> platform_;
  const std::shared_ptr<Network> network_;  // a client may keep it, closed
  const int port_;
  std::unique_ptr<Transfers> transfers_;
  std::shared_ptr<Library> library_;
  std::shared_ptr<client::Connection> connection_;

  // It may lack any but the agent.
  std::unique_ptr<HeadActors> head_;
  std::unique_ptr<Deputy> deputy_;
  std::unique_ptr<Recipient<wire::ToFront>> front_;
  std::unique_ptr<Cache> cache_;
  std::vector<std::unique_ptr<Recipient<wire::WorkerMessage>>> workers_;
  std::unique_ptr<Recipient<wire::ToAgent>> agent_;
};

}  // namespace troupe
