#pragma once

// One process on each machine keeps its wanted nodes running. Nodes outlive it, and the next one adopts them.

#include "cluster/host/state_dir.h"

namespace troupe {

// The supervisor's life. It ends when no node is wanted or left. On a signal it stops them all first.
void supervise(const StateDir& state);

// Starts a supervisor if there is none; otherwise has it look at the files now.
void wake_supervisor(const StateDir& state);

}  // namespace troupe
