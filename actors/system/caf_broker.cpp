#include "actors/system/caf_broker.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/send.hpp>
#include <limits>

namespace troupe {
namespace {

using Broker = caf::io::basp_broker;

// Brokers run on the middleman's thread.
void with_broker(caf::actor_system& system, const std::function<void(Broker&)>& use) {
  system.middleman().run_later([use, handle = system.middleman().named_broker<Broker>(caf::atom("BASP"))] {
    auto& broker = static_cast<Broker&>(*caf::actor_cast<caf::abstract_actor*>(handle));
    if (!broker.getf(caf::abstract_actor::is_terminated_flag)) use(broker);
  });
}

}  // namespace

void forget_departed_nodes(caf::actor_system& system) {
  with_broker(system, [](Broker& broker) {
    std::erase_if(broker.spawn_servers, [&](const auto& entry) {
      if (broker.instance.tbl().lookup_direct(entry.first)) return false;
      caf::anon_send_exit(entry.second, caf::exit_reason::kill);
      return true;
    });
    // Messages that were queued for a connection as it closed go to one spare buffer, which stands in for
    // every unknown handle.
    const auto unknown = caf::io::connection_handle::from_int(std::numeric_limits<int64_t>::max());
    broker.wr_buf(unknown) = std::vector<char>();
  });
}

void send_more_heartbeats(caf::actor_system& system) {
  constexpr caf::timespan kInterval = std::chrono::milliseconds(250), kNoTimeout{0};
  caf::anon_send(system.middleman().named_broker<Broker>(caf::atom("BASP")), caf::tick_atom::value,
                 system.clock().now(), kInterval, kNoTimeout);
}

void accept_only_speakers(caf::actor_system& system, int port) {
  with_broker(system, [port](Broker& broker) {
    const int seconds = 1;
    setsockopt(static_cast<int>(broker.hdl_by_port(port).id()), IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds,
               sizeof seconds);
  });
}

}  // namespace troupe
