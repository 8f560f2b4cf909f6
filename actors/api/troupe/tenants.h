// Who calls, what they may do, and what they have used. The order of each struct's fields is that of
// schema/client.capnp.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace troupe::client {

// Patterns, in which `*` matches any text.
struct Rights {
  std::vector<std::string> adapters;  // the names that it may use
  std::vector<std::string> sources;   // the folders, hub ids and buckets that it may import
};

// Whom a client's calls are for.
struct Caller {
  std::string tenant;  // tenants share the tokenizers and the imports in proportion to their weights
  float weight = 1;
  std::optional<Rights> rights;  // absent: all
  // For the audit trail:
  std::string user;   // named there if there is no tenant
  std::string via;    // such as "command"
  uint64_t call = 0;  // set by the client
};

// The holder of an API key.
struct Tenant {
  std::string name;  // in logs, metrics and usage. Tenants share no cached prompts.
  std::string key;   // never stored, and never listed
  std::vector<std::string> adapters = std::vector<std::string>(1, "*");  // braces here crash GCC 12
  double requests_per_minute = 0;                                        // on each front; 0: no limit
  double weight = 1;                                                     // its share of whatever is contended
  bool admin = false;                                                    // may change adapters
  std::optional<std::vector<std::string>> sources;                       // absent: as `adapters`
  double tokens_per_minute = 0;  // of prompts and answers, on each front; 0: no limit
  std::string key_hash;          // in a list: the key's SHA-256, in hexadecimal
  // In a list: stands for its settings. An update that carries one is a conflict if they have changed since.
  uint64_t revision = 0;
};

enum class TenantAction {
  add,
  update,  // all but the key
  rekey,   // only the key
  remove,
};

// A front may rely on a list of tenants for so long after asking for it. A change waits that out.
inline constexpr std::chrono::milliseconds kTenantLease{500};
// The same when the head has not answered. It is longer than it takes to ask again. A new head waits it out.
inline constexpr std::chrono::milliseconds kTenantLeaseWithoutHead{2000};

// The stored tenants, by name. Those of nodes.yaml are not among them.
struct TenantList {
  uint64_t revision = 0;
  std::vector<Tenant> tenants;  // left out if the revision is the one that the caller knows
};

struct UsageQuery {
  std::string tenant;   // empty: all
  std::string adapter;  // likewise
  // Unix times. An hour counts whole if any of it lies from `since` to before `until`.
  int64_t since = 0;
  int64_t until = 0;  // 0: no end
  bool by_hour = false;
};

struct UsageRow {
  std::string tenant;
  std::string adapter;  // its name, the base model's, or "(blend)"
  int64_t hour = 0;     // with by_hour: the Unix time at which it began
  int64_t requests = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // of those
  int64_t generated_tokens = 0;
};

struct Usage {
  std::vector<UsageRow> rows;  // sorted by tenant, adapter and hour
};

struct AuditQuery {
  std::string subject;  // an adapter's or a tenant's name; empty: all
  int64_t before = 0;   // only lines with a lower id; 0: all
  int limit = 100;      // at most 1,000
};

struct AuditLine {
  int64_t id = 0;
  int64_t time = 0;  // Unix time
  std::string who;
  std::string via;
  std::string action;
  std::string subject;
  std::string detail;
};

struct AuditTrail {
  std::vector<AuditLine> lines;  // newest first
};

}  // namespace troupe::client
