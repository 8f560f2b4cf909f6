#pragma once

// What lies between processes: connections that behave as CAF's do over TCP, and transfers.

#include <deque>

#include "runtime/transfer/transfers.h"
#include "tests/simulation/world/world.h"

namespace troupe::simulation {

class Cables {
 public:
  Cables(World& world, Duration peer_timeout);

  // It listens under its host's name.
  void listen(const ProcessRef& process, int port) { listeners_[{process->host, port}] = process; }
  void connect(const ProcessRef& from, const client::Address& address,
               const client::Callback<RemoteRef>& done);
  std::unique_ptr<Transfers> transfers_of(const ProcessRef& process);

  // Nothing passes between the hosts for that long. What was sent arrives later, if the connection lasts.
  void cut(const std::string& one, const std::string& other, Duration time);
  bool is_cut(const std::string& one, const std::string& other) const;
  // Breaks their connection, of which each learns in its own time.
  void reset(const std::string& one, const std::string& other);
  // As the kernel does when a process ends.
  void close_all(const Process& process);

  uint64_t bytes_sent() const { return bytes_sent_; }
  std::function<bool()> transfer_fails = [] { return false; };

 private:
  struct End {
    ProcessRef process;
    bool open = true;
    Instant heard;
    std::deque<std::optional<std::string>> arriving;  // nothing: the other end has closed
    RemoteRef remote;                                 // which sends from this end
  };
  using Cable = std::array<End, 2>;
  using CableRef = std::shared_ptr<Cable>;
  class CableRemote;
  class CableTransfers;

  struct Offer {
    ProcessRef source;
    Payload payload;
  };

  void try_connect(const ProcessRef& from, const client::Address& address, Instant began,
                   const client::Callback<RemoteRef>& done);
  void send(const CableRef& cable, int from, std::optional<std::string> bytes);
  void arrive(const CableRef& cable, int at);
  void close(const CableRef& cable, int at);
  void exchange_heartbeats();

  World& world_;
  const Duration peer_timeout_;
  std::map<std::pair<std::string, int>, ProcessRef> listeners_;
  std::map<std::pair<std::string, std::string>, CableRef> cables_;  // by the ids of their processes, in order
  std::map<std::pair<std::string, std::string>, Instant> cut_until_;
  std::map<std::string, Offer> offers_;  // by secret
  uint64_t bytes_sent_ = 0;
};

// Stopping it ends the process.
std::unique_ptr<Platform> platform_of(World& world, Cables& cables, ProcessRef process);

}  // namespace troupe::simulation
