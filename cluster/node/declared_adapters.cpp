#include "cluster/node/declared_adapters.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <set>

#include "cluster/host/process.h"
#include "cluster/host/records.h"
#include "cluster/node/node_settings.h"
#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/source/source.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

// Changes when a file in the folder, or in a checkpoint within it, does. Empty if there is no such folder.
std::string stamp_of_files(const std::string& source) {
  std::error_code ignored;
  if (is_remote_source(source) || !fs::is_directory(source, ignored)) return {};
  std::set<std::string> files;
  for (fs::recursive_directory_iterator entry(source, fs::directory_options::skip_permission_denied, ignored);
       entry != end(entry); entry.increment(ignored)) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    if (!entry->is_regular_file(ignored)) continue;
    files.insert(fmt::format("{} {} {}", entry->path().string(), entry->file_size(ignored),
                             entry->last_write_time(ignored).time_since_epoch().count()));
  }
  return sha256_hex(fmt::to_string(fmt::join(files, "\n")));
}

// False if the name is unknown.
template <class Call>
bool if_found(Call call) {
  try {
    call();
    return true;
  } catch (const client::Error& error) {
    if (error.failure().kind != client::FailureKind::not_found) throw;
    return false;
  }
}

// At a cluster's start, the other heads may still be loading their weights, and the leader may change.
client::Adapter add_when_heads_are_there(const client::Client& client, const client::NewAdapter& adapter) {
  for (const Deadline deadline = from_now(kTimeToJoin);; nap(std::chrono::seconds(1))) {
    try {
      return client.add_adapter(adapter);
    } catch (const client::Error& error) {
      const std::string& field = error.failure().field;
      if ((field != "heads" && field != "etcd") || stop_requested() || has_passed(deadline)) throw;
      spdlog::info("adapter '{}' waits: {}", adapter.name, error.what());
    }
  }
}

// A head that has lost its disk asks the audit trail, since adding the adapter again would undo any later
// rollback or replacement.
bool was_last_declared_as(const client::Client& client, const std::string& name, const std::string& source) {
  for (client::AuditQuery query{.subject = name, .limit = 1000};;) {
    const std::vector<client::AuditLine> lines = client.audit_trail(query).lines;
    if (lines.empty()) return false;
    const auto last = std::ranges::find(lines, kDeclaredVia, &client::AuditLine::via);
    if (last != lines.end()) return last->action != "remove" && last->detail.ends_with(", from " + source);
    query.before = lines.back().id;
  }
}

}  // namespace

void register_declared_adapters(const StateDir& state, const client::Client& client) {
  const auto wanted = load_or_default<HeadPlan>(state.head_plan()).adapters;
  const auto before = load_or_default<DeclaredAdapters>(state.declared_adapters());
  DeclaredAdapters declared = before;
  std::vector<std::string> failures;

  for (const auto& [name, source] : wanted) {
    if (stop_requested()) break;
    // With its folder gone the stamp is empty, and the store's copy stands.
    const std::string entry = source + '\n' + stamp_of_files(source);
    try {
      const bool unchanged = before.contains(name) ? before.at(name).starts_with(entry)
                                                   : was_last_declared_as(client, name, source);
      if (unchanged && if_found([&, &name = name] { client.adapter_history(name); })) {
        declared.try_emplace(name, entry);
        continue;
      }
      const client::Adapter added =
          add_when_heads_are_there(client, {.name = name, .source = source, .replace = true});
      for (const std::string& warning : added.warnings) spdlog::warn("adapter '{}': {}", name, warning);
      declared[name] = entry;
    } catch (const client::Error& error) {
      failures.push_back(fmt::format("adapter '{}': {}", name, error.what()));
    }
  }
  for (const auto& entry : before) {
    if (wanted.contains(entry.first)) continue;
    if_found([&] { client.remove_adapter(entry.first); });
    declared.erase(entry.first);
  }

  if (declared != before) save_record(state.declared_adapters(), declared);
  if (!failures.empty()) refuse("{}", fmt::join(failures, "; "));
}

}  // namespace troupe
