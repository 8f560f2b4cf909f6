#pragma once

namespace caf {
class actor_system;
}

namespace troupe {

// CAF 0.17 keeps an actor, and the last unsent messages, for every process that ever connected, and each
// `cluster status` is one. This drops those of the processes that have gone. Any thread may call it.
void forget_departed_nodes(caf::actor_system& system);

}  // namespace troupe
