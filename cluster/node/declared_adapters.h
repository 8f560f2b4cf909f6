#pragma once

#include "cluster/host/state_dir.h"
#include "troupe/client.h"

namespace troupe {

// The audit trail's `via` for these changes.
inline constexpr char kDeclaredVia[] = "nodes.yaml";

// Brings the store in line with the adapters of nodes.yaml. An entry whose source and files are unchanged
// is left alone, and so are adapters added at run time. Does what it can, then throws what went wrong.
void register_declared_adapters(const StateDir& state, const client::Client& client);

}  // namespace troupe
