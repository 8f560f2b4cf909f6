// What the catalogue holds beside adapters: tenants, their usage, and the audit trail.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/store/catalogue.h"

namespace troupe {

struct StoredTenant {
  std::string name;
  std::string key_hash;
  std::string settings;  // JSON
};

struct StoredUsage {
  std::string tenant;
  std::string adapter;
  int64_t hour = 0;  // the Unix time at which it began
  int64_t requests = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
};

struct UsageFilter {
  std::string tenant;   // empty: all
  std::string adapter;  // likewise
  int64_t since = 0;    // an hour counts if any of it lies from here to before `until`
  int64_t until = 0;    // 0: no end
  bool by_hour = false;
};

struct StoredAuditLine {
  int64_t id = 0;
  int64_t time = 0;
  std::string who;
  std::string via;
  std::string action;
  std::string subject;
  std::string detail;
};

// Any thread may call it. A change is on disk when its call returns.
class Ledger {
 public:
  static constexpr int64_t kMaxTenants = 10'000;
  // Of all tenants together, since a front gets them in one message.
  static constexpr int64_t kMaxSettingsBytes = 4 << 20;
  static constexpr size_t kMaxUsageRows = 100'000;

  explicit Ledger(Catalogue& catalogue) : catalogue_(catalogue) {}

  std::vector<StoredTenant> tenants() const;
  // A taken name or key is a conflict, and an unknown name not found.
  void add_tenant(const StoredTenant& tenant, const Author& author);
  void set_settings(const std::string& name, const std::string& settings, const Author& author);
  void set_key(const std::string& name, const std::string& key_hash, const Author& author);
  void remove_tenant(const std::string& name, const Author& author);

  // A reporter numbers its reports from 1. One that has been added before is skipped.
  void add_usage(uint64_t reporter, int64_t sequence, const std::vector<StoredUsage>& rows);
  // Sorted by tenant, adapter and hour.
  std::vector<StoredUsage> usage(const UsageFilter& filter) const;

  // Newest first, from before the line `before` unless that is 0. An empty subject stands for all.
  std::vector<StoredAuditLine> audit(const std::string& subject, int64_t before, int64_t limit) const;

 private:
  template <class Edit>
  void edit_tenant(const std::string& name, const char* action, const std::string& detail,
                   const Author& author, Edit edit);

  Catalogue& catalogue_;
};

}  // namespace troupe
