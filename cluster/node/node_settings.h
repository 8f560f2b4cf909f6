#pragma once

#include "actors/node/node.h"
#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"

namespace troupe {

// How long a process that has never served waits for the head, which may itself be fetching a model.
inline constexpr std::chrono::minutes kTimeToJoin{10};

client::Credentials credentials_of(const StateDir& state, const NodeSpec& spec);
std::vector<Address> head_addresses_of(const NodeSpec& spec);
// The caller adds `autoscaling`.
HeadSettings head_settings_of(const StateDir& state, const std::string& name, const HeadSpec& spec);

// For a process that runs the whole node. The caller adds `head` and `on_stop`.
NodeSettings settings_of(const StateDir& state, const NodeSpec& spec);

}  // namespace troupe
