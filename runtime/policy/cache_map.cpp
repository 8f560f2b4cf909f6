#include "runtime/policy/cache_map.h"

#include <algorithm>
#include <utility>

namespace troupe {

void CacheMap::set_held(NodeId node, const std::string& adapter, bool held) {
  Copies& copies = adapters_[adapter];
  copies.fetchers.erase(node);
  if (!held) {
    std::erase(copies.holders, node);
  } else if (std::ranges::count(copies.holders, node) == 0) {
    copies.holders.push_back(node);
  }
  if (copies.holders.size() < 2) {
    replicated_.erase(adapter);
  } else if (held) {
    replicated_.insert(adapter);
  }
  if (copies.holders.empty() && copies.fetchers.empty()) adapters_.erase(adapter);
}

void CacheMap::remove_node(NodeId node) {
  for (auto& [adapter, copies] : adapters_) {
    std::erase(copies.holders, node);
    copies.fetchers.erase(node);
  }
  std::erase_if(adapters_,
                [](const auto& each) { return each.second.holders.empty() && each.second.fetchers.empty(); });
}

FetchSource CacheMap::choose_source(NodeId node, const std::string& adapter, std::span<const NodeId> tried) {
  Copies& copies = adapters_[adapter];
  copies.fetchers.erase(node);
  const auto usable = [&](NodeId peer) { return peer != node && std::ranges::count(tried, peer) == 0; };

  bool worth_waiting = false;
  std::map<NodeId, int> feeding;
  for (const auto& [fetcher, source] : copies.fetchers) {
    worth_waiting |= usable(fetcher);
    if (source.kind == FetchSource::peer) ++feeding[source.node];
  }

  FetchSource best;
  int fewest = kFanOut;
  for (const NodeId holder : copies.holders) {
    if (!usable(holder)) continue;
    worth_waiting = true;
    if (feeding[holder] >= fewest) continue;
    fewest = feeding[holder];
    best = {FetchSource::peer, holder};
  }
  if (!worth_waiting) best.kind = FetchSource::store;
  if (best.kind != FetchSource::wait) copies.fetchers[node] = best;
  return best;
}

std::span<const NodeId> CacheMap::holders(const std::string& adapter) const {
  const auto found = adapters_.find(adapter);
  if (found == adapters_.end()) return {};
  return found->second.holders;
}

std::set<std::string> CacheMap::take_replicated() { return std::exchange(replicated_, {}); }

}  // namespace troupe
