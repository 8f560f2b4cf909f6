#include "runtime/store/ledger.h"

#include <limits>

#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr int64_t kHourSeconds = 3600;
constexpr int64_t kNoEnd = std::numeric_limits<int64_t>::max();

bool has_tenant(Database& database, const std::string& name) {
  return database.integer("SELECT 1 FROM tenants WHERE name = ?", name) != 0;
}

void check_totals(Database& database) {
  if (database.integer("SELECT count(*) FROM tenants") > Ledger::kMaxTenants)
    refuse("{} tenants may be stored", Ledger::kMaxTenants);
  if (database.integer("SELECT sum(length(CAST(settings AS BLOB))) FROM tenants") > Ledger::kMaxSettingsBytes)
    refuse("the stored tenants' settings may have {} MiB together; use patterns for their adapters",
           Ledger::kMaxSettingsBytes >> 20);
}

void require_new_key(Database& database, const std::string& key_hash) {
  if (database.integer("SELECT 1 FROM tenants WHERE key_hash = ?", key_hash) != 0)
    throw Error(ErrorKind::conflict, "that key is in use", "key");
}

}  // namespace

std::vector<StoredTenant> Ledger::tenants() const {
  return catalogue_.scan([](Database& database) {
    std::vector<StoredTenant> tenants;
    for (Statement rows = database.query("SELECT name, key_hash, settings FROM tenants ORDER BY name");
         rows.next();)
      tenants.push_back({rows.text(0), rows.text(1), rows.text(2)});
    return tenants;
  });
}

void Ledger::add_tenant(const StoredTenant& tenant, const Author& author) {
  catalogue_.write([&](Database& database) {
    if (has_tenant(database, tenant.name))
      fail(ErrorKind::conflict, "a tenant named '{}' exists already", tenant.name);
    require_new_key(database, tenant.key_hash);
    database.run("INSERT INTO tenants VALUES (?, ?, ?)", tenant.name, tenant.key_hash, tenant.settings);
    check_totals(database);
    catalogue_.audit(author, "add_tenant", tenant.name, tenant.settings);
    return true;
  });
}

template <class Edit>
void Ledger::edit_tenant(const std::string& name, const char* action, const std::string& detail,
                         const Author& author, Edit edit) {
  catalogue_.write([&](Database& database) {
    if (!has_tenant(database, name)) fail(ErrorKind::not_found, "no stored tenant is named '{}'", name);
    edit(database);
    check_totals(database);
    catalogue_.audit(author, action, name, detail);
    return true;
  });
}

void Ledger::set_settings(const std::string& name, const std::string& settings, const Author& author) {
  edit_tenant(name, "update_tenant", settings, author, [&](Database& database) {
    database.run("UPDATE tenants SET settings = ? WHERE name = ?", settings, name);
  });
}

void Ledger::set_key(const std::string& name, const std::string& key_hash, const Author& author) {
  edit_tenant(name, "rekey_tenant", "", author, [&](Database& database) {
    require_new_key(database, key_hash);
    database.run("UPDATE tenants SET key_hash = ? WHERE name = ?", key_hash, name);
  });
}

void Ledger::remove_tenant(const std::string& name, const Author& author) {
  edit_tenant(name, "remove_tenant", "", author,
              [&](Database& database) { database.run("DELETE FROM tenants WHERE name = ?", name); });
}

void Ledger::add_usage(uint64_t reporter, int64_t sequence, const std::vector<StoredUsage>& rows) {
  const auto id = static_cast<int64_t>(reporter);
  catalogue_.write([&](Database& database) {
    if (database.integer("SELECT sequence FROM usage_reports WHERE reporter = ?", id) >= sequence)
      return false;
    database.run("INSERT OR REPLACE INTO usage_reports VALUES (?, ?)", id, sequence);
    for (const StoredUsage& row : rows) {
      database.run(
          "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE SET "
          "requests = requests + ?4, prompt_tokens = prompt_tokens + ?5, "
          "cached_tokens = cached_tokens + ?6, generated_tokens = generated_tokens + ?7",
          row.hour, row.tenant, row.adapter, row.requests, row.prompt_tokens, row.cached_tokens,
          row.generated_tokens);
    }
    return true;
  });
}

std::vector<StoredUsage> Ledger::usage(const UsageFilter& filter) const {
  const std::string sql = fmt::format(
      "SELECT tenant, adapter, {}, sum(requests), sum(prompt_tokens), sum(cached_tokens), "
      "sum(generated_tokens) FROM usage "
      "WHERE {} AND (?2 = '' OR adapter = ?2) AND hour > ?3 AND hour < ?4 GROUP BY 1, 2, 3 ORDER BY 1, 2, 3",
      filter.by_hour ? "hour" : "NULL", filter.tenant.empty() ? "?1 = ''" : "tenant = ?1");
  return catalogue_.scan([&](Database& database) {
    std::vector<StoredUsage> found;
    Statement rows =
        database.query(sql, filter.tenant, filter.adapter, std::max<int64_t>(filter.since, 0) - kHourSeconds,
                       filter.until != 0 ? filter.until : kNoEnd);
    while (rows.next()) {
      if (found.size() == kMaxUsageRows)
        refuse("the usage has over {} rows; ask for one tenant, or a shorter time", kMaxUsageRows);
      found.push_back({rows.text(0), rows.text(1), rows.integer(2), rows.integer(3), rows.integer(4),
                       rows.integer(5), rows.integer(6)});
    }
    return found;
  });
}

std::vector<StoredAuditLine> Ledger::audit(const std::string& subject, int64_t before, int64_t limit) const {
  const std::string sql = fmt::format(
      "SELECT id, time, who, via, action, subject, detail FROM audit WHERE {} AND id < ?2 ORDER BY id DESC "
      "LIMIT ?3",
      subject.empty() ? "?1 = ''" : "subject = ?1");
  return catalogue_.scan([&](Database& database) {
    std::vector<StoredAuditLine> lines;
    for (Statement rows = database.query(sql, subject, before != 0 ? before : kNoEnd, limit); rows.next();) {
      lines.push_back({rows.integer(0), rows.integer(1), rows.text(2), rows.text(3), rows.text(4),
                       rows.text(5), rows.text(6)});
    }
    return lines;
  });
}

}  // namespace troupe
