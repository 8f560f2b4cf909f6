#include "actors/node/device_members.h"

#include <algorithm>

#include "actors/protocol/process_names.h"

namespace troupe {
namespace {

void add_cache(const client::CacheStatus& part, client::CacheStatus& sum) {
  sum.budget_bytes += part.budget_bytes;
  sum.used_bytes += part.used_bytes;
  sum.adapters_cached += part.adapters_cached;
  sum.adapters.insert(sum.adapters.end(), part.adapters.begin(), part.adapters.end());
  sum.hits += part.hits;
  sum.peer_fetches += part.peer_fetches;
  sum.store_fetches += part.store_fetches;
  sum.failed_fetches += part.failed_fetches;
  sum.direct_fetches += part.direct_fetches;
  if (!part.transport.empty()) sum.transport = part.transport;
}

}  // namespace

DeviceMembers::DeviceMembers(std::string node, std::vector<std::string> devices)
    : node_(std::move(node)), devices_(std::move(devices)) {}

void DeviceMembers::set_members(const std::vector<wire::Member>& members) {
  joined_.clear();
  std::ranges::copy_if(members, std::back_inserter(joined_), [this](const wire::Member& member) {
    return is_device_process(member.name) && node_of(member.name) == node_;
  });
}

bool DeviceMembers::all_ready() const {
  return std::ranges::count(joined_, wire::NodeState::ready, &wire::Member::state) >= std::ssize(devices_);
}

std::vector<std::pair<std::string, wire::Body>> DeviceMembers::to_each(const wire::ToAgent& message) const {
  std::vector<std::pair<std::string, wire::Body>> messages;
  messages.reserve(joined_.size());
  for (const wire::Member& member : joined_) messages.emplace_back(member.peer, message);
  return messages;
}

void DeviceMembers::add_status(std::vector<Result<client::NodeStatus>>& answers,
                               client::NodeStatus& node) const {
  for (int slot = 0; slot < std::ssize(devices_); ++slot) {
    const auto answer = std::ranges::find_if(answers, [&](Result<client::NodeStatus>& each) {
      return each.ok() && each.value().name == device_process_name(node_, slot) &&
             each.value().workers.size() == 1;
    });
    if (answer == answers.end()) {
      node.workers.push_back({.device = devices_[slot], .progressing = false});
      continue;
    }
    const client::NodeStatus& process = answer->value();
    node.workers.push_back(process.workers[0]);
    node.cache.bytes_fetched += process.cache.bytes_fetched;
    // Only a leader caches adapters.
    if (process.workers[0].shard == 0) add_cache(process.cache, node.cache);
  }
}

}  // namespace troupe
