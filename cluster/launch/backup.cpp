#include <spdlog/spdlog.h>

#include "cluster/host/records.h"
#include "cluster/launch/launch.h"
#include "runtime/common/error.h"
#include "runtime/etcd/log.h"
#include "runtime/store/store.h"

namespace troupe {
namespace {

// A head of this machine, and if possible one that is running.
std::optional<NodeSpec> head_here(const StateDir& state) {
  std::optional<NodeSpec> found;
  for (const std::string& name : state.installed_nodes()) {
    std::optional<NodeSpec> spec = load_record<NodeSpec>(state.spec(name));
    if (!spec || !spec->head) continue;
    if (lock_holder(state.lock(name))) return spec;
    if (!found || spec->head->first) found = std::move(spec);
  }
  return found;
}

// A backup is how one recovers from a lost etcd, so it must work without one.
void catch_up_if_possible(const EtcdOptions& options, Database& copy, const std::filesystem::path& scratch) {
  try {
    etcd::catch_up(*etcd::connect(options), copy, scratch);
  } catch (const Error& error) {
    spdlog::warn("the backup is of this head's own copy, which may lack the last changes: {}", error.what());
  }
}

}  // namespace

StoreTotals back_up_cluster(const StateDir& state, const std::filesystem::path& destination) {
  const NodeSpec spec = head_here(state).value_or(NodeSpec{});
  const auto members = load_or_default<ClusterRecord>(state.record()).members;
  if (!spec.head && !members.empty() && !members[0].access.local()) {
    refuse("the store is on {}; there, run `{} backup {} FOLDER`", members[0].host,
           members[0].access.program.string(), members[0].access.state_dir.string());
  }
  if (!spec.head) return back_up_store(state.store(), destination);
  BackupSources sources{spec.head->store_bucket};
  if (!spec.head->etcd.endpoints.empty())
    sources.catch_up = std::bind_front(catch_up_if_possible, spec.head->etcd);
  return back_up_store(state.store_of(spec.node.name, spec.head->first), destination, sources);
}

}  // namespace troupe
