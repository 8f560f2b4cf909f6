#pragma once

// What CAF 0.17's network broker needs beyond its settings. Any thread may call these.

namespace caf {
class actor_system;
}

namespace troupe {

// CAF keeps an actor, and the last unsent messages, for every process that ever connected, and each
// `cluster status` is one. This drops those of the processes that have gone.
void forget_departed_nodes(caf::actor_system& system);

// A peer's timeout may be shorter than ours. These heartbeats, unlike CAF's usual ones, end no handshake.
void send_more_heartbeats(caf::actor_system& system);

// CAF spins while a connection that it has accepted is silent, so the kernel keeps those from it.
void accept_only_speakers(caf::actor_system& system, int port);

}  // namespace troupe
