#include "actors/system/departed_nodes.h"

#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/send.hpp>
#include <limits>

namespace troupe {

void forget_departed_nodes(caf::actor_system& system) {
  using Broker = caf::io::basp_broker;
  const caf::actor handle = system.middleman().named_broker<Broker>(caf::atom("BASP"));
  // Brokers run on the middleman's thread.
  system.middleman().run_later([handle] {
    auto& broker = static_cast<Broker&>(*caf::actor_cast<caf::abstract_actor*>(handle));
    if (broker.getf(caf::abstract_actor::is_terminated_flag)) return;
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

}  // namespace troupe
