#include "runtime/store/layout.h"

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/sha256.h"

namespace troupe {
namespace {

constexpr int kApplicationId = 0x54727065;  // "Trpe"

// The triggers keep the counts, so that nothing scans a table at start-up or to find what is unused.
// A version repeats its content's size, so that a page of the list reads only neighbouring rows.
constexpr char kFormat1[] = R"(
CREATE TABLE contents (hash TEXT PRIMARY KEY, bytes INTEGER NOT NULL, uses INTEGER NOT NULL DEFAULT 0)
  WITHOUT ROWID;
CREATE INDEX unused_contents ON contents (hash) WHERE uses = 0;
CREATE TABLE versions (name TEXT, version INTEGER, content TEXT NOT NULL, source TEXT NOT NULL,
  bytes INTEGER NOT NULL, created INTEGER NOT NULL, PRIMARY KEY (name, version)) WITHOUT ROWID;
CREATE INDEX versions_by_content ON versions (content);
CREATE TABLE names (name TEXT PRIMARY KEY, version INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE totals (names INTEGER NOT NULL, contents INTEGER NOT NULL, bytes INTEGER NOT NULL);
INSERT INTO totals VALUES (0, 0, 0);

CREATE TRIGGER version_added AFTER INSERT ON versions
  BEGIN UPDATE contents SET uses = uses + 1 WHERE hash = new.content; END;
CREATE TRIGGER version_removed AFTER DELETE ON versions
  BEGIN UPDATE contents SET uses = uses - 1 WHERE hash = old.content; END;
CREATE TRIGGER name_added AFTER INSERT ON names BEGIN UPDATE totals SET names = names + 1; END;
CREATE TRIGGER name_removed AFTER DELETE ON names BEGIN UPDATE totals SET names = names - 1; END;
CREATE TRIGGER content_added AFTER INSERT ON contents
  BEGIN UPDATE totals SET contents = contents + 1, bytes = bytes + new.bytes; END;
CREATE TRIGGER content_removed AFTER DELETE ON contents
  BEGIN UPDATE totals SET contents = contents - 1, bytes = bytes - old.bytes; END;
)";

// Format 1 kept no history, and its rollback went to the next lower version.
constexpr char kToFormat2[] = R"(
ALTER TABLE versions ADD COLUMN note TEXT NOT NULL DEFAULT '';
ALTER TABLE versions ADD COLUMN traffic REAL NOT NULL DEFAULT 0;
UPDATE versions SET traffic = 1 WHERE (name, version) IN (SELECT name, version FROM names);
CREATE TABLE history (name TEXT, place INTEGER, version INTEGER NOT NULL, PRIMARY KEY (name, place)) WITHOUT ROWID;
INSERT INTO history
  SELECT v.name, v.version, v.version FROM names n JOIN versions v ON v.name = n.name AND v.version <= n.version;

CREATE TABLE audit (id INTEGER PRIMARY KEY, time INTEGER NOT NULL, who TEXT NOT NULL, via TEXT NOT NULL,
  action TEXT NOT NULL, subject TEXT NOT NULL, detail TEXT NOT NULL);
CREATE INDEX audit_by_subject ON audit (subject);
CREATE TABLE tenants (name TEXT PRIMARY KEY, key_hash TEXT NOT NULL UNIQUE, settings TEXT NOT NULL);
CREATE TABLE usage (hour INTEGER, tenant TEXT, adapter TEXT, requests INTEGER NOT NULL,
  prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL, generated_tokens INTEGER NOT NULL,
  PRIMARY KEY (hour, tenant, adapter)) WITHOUT ROWID;
CREATE INDEX usage_by_tenant ON usage (tenant, hour);
CREATE TABLE usage_reports (reporter INTEGER PRIMARY KEY, sequence INTEGER NOT NULL);
PRAGMA user_version = 2;
)";

}  // namespace

std::filesystem::path StoreLayout::file_of(const std::string& content) const {
  if (content.size() != 64 || content.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail(ErrorKind::not_found, "'{}' is not the hash of an adapter's content", content);
  }
  return contents() / content.substr(0, 2) / content;
}

Database StoreLayout::open_catalogue() const {
  Database database(catalogue());
  if (database.integer("SELECT count(*) FROM sqlite_schema") == 0) {
    Transaction transaction(database);
    database.run_script(
        fmt::format("{} PRAGMA application_id = {}; PRAGMA user_version = 1", kFormat1, kApplicationId));
    transaction.commit();
  }
  if (database.integer("PRAGMA application_id") != kApplicationId) {
    refuse("{} is not the catalogue of an adapter store", catalogue().string());
  }
  if (const int64_t format = database.integer("PRAGMA user_version"); format < 1 || format > kStoreFormat) {
    refuse("the adapter store in {} has format {}, and this Troupe reads format {}; use a newer release",
           folder_.string(), format, kStoreFormat);
  }
  return database;
}

SharedBytes StoreLayout::read_content(const std::string& content) const {
  const std::filesystem::path file = file_of(content);
  SharedBytes bytes = share_file(file);
  if (sha256_hex(bytes.view) != content) {
    fail(ErrorKind::internal, "{} is corrupt: it does not match its hash; add the adapter again to repair it",
         file.string());
  }
  return bytes;
}

bool StoreLayout::has_file(const std::string& content) const {
  std::error_code ignored;
  return std::filesystem::exists(file_of(content), ignored);
}

void migrate_catalogue(Database& catalogue) {
  if (catalogue.integer("PRAGMA user_version") == kStoreFormat) return;
  Transaction transaction(catalogue);
  catalogue.run_script(kToFormat2);
  transaction.commit();
}

void add_optional_tables(Database& catalogue, bool with_etcd) {
  catalogue.run(
      "CREATE TABLE IF NOT EXISTS objects (hash TEXT PRIMARY KEY, bytes INTEGER NOT NULL, name TEXT NOT "
      "NULL) WITHOUT ROWID");
  if (with_etcd) catalogue.run("CREATE TABLE IF NOT EXISTS replica (tip TEXT NOT NULL)");
}

const std::vector<std::string>& shared_tables() {
  static const std::vector<std::string> tables = {"versions", "names", "history",       "objects",
                                                  "tenants",  "usage", "usage_reports", "audit"};
  return tables;
}

StoreTotals read_totals(Database& catalogue) {
  Statement row = catalogue.query("SELECT names, contents, bytes FROM totals");
  row.next();
  const auto count = [&](int column) { return static_cast<uint64_t>(row.integer(column)); };
  return {count(0), count(1), count(2)};
}

}  // namespace troupe
