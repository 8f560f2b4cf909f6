#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace troupe {

using NodeId = uint32_t;

struct FetchSource {
  enum Kind { peer, store, wait } kind = wait;  // wait: ask again after the next change
  NodeId node = 0;                              // of a peer
};

// Which node's RAM holds which adapter, and where a node that lacks one gets it. Only one node at a time
// reads an adapter from the store, and each copy feeds two others at a time, so it spreads as a tree.
class CacheMap {
 public:
  static constexpr int kFanOut = 2;

  // Also ends the node's fetch of it.
  void set_held(NodeId node, const std::string& adapter, bool held);
  void remove_node(NodeId node);

  // Unless it says to wait, the fetch counts as begun. `tried` are the peers that have failed it.
  FetchSource choose_source(NodeId node, const std::string& adapter, std::span<const NodeId> tried);

  // The longest-standing first.
  std::span<const NodeId> holders(const std::string& adapter) const;
  // The adapters that have gained a second or further copy since the last call.
  std::set<std::string> take_replicated();

 private:
  struct Copies {
    std::vector<NodeId> holders;
    std::map<NodeId, FetchSource> fetchers;
  };

  std::unordered_map<std::string, Copies> adapters_;
  std::set<std::string> replicated_;
};

}  // namespace troupe
