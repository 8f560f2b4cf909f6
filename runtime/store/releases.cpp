#include "runtime/store/releases.h"

#include <algorithm>
#include <ctime>
#include <set>

#include "runtime/common/error.h"
#include "runtime/common/json.h"

namespace troupe::releases {
namespace {

constexpr int64_t kHistoryDepth = 100;
constexpr size_t kMaxVersionsInSplit = 16;

template <class... Parameters>
std::vector<StoredVersion> select(Database& database, std::string_view condition,
                                  const Parameters&... parameters) {
  Statement rows = database.query(
      fmt::format(
          "SELECT n.name, v.version, v.content, v.source, v.bytes, v.created, v.version = n.version, v.note, "
          "v.traffic FROM names n CROSS JOIN versions v ON v.name = n.name WHERE {}",
          condition),
      parameters...);
  std::vector<StoredVersion> versions;
  while (rows.next()) {
    versions.push_back({rows.text(0), rows.integer(1), rows.text(2), rows.text(3),
                        static_cast<uint64_t>(rows.integer(4)), rows.integer(5), rows.integer(6) != 0,
                        rows.text(7), rows.real(8)});
  }
  return versions;
}

// The version on top of the history. 0 if there is none.
int64_t top(Database& database, const std::string& name) {
  return database.integer("SELECT version FROM history WHERE name = ? ORDER BY place DESC LIMIT 1", name);
}

// The place in the history of the version that was live before the top one.
int64_t place_below_top(Database& database, const std::string& name) {
  return database.integer("SELECT max(place) FROM history WHERE name = ? AND version != ?", name,
                          top(database, name));
}

int64_t version_at(Database& database, const std::string& name, int64_t place) {
  return database.integer("SELECT version FROM history WHERE name = ? AND place = ?", name, place);
}

void pop_above(Database& database, const std::string& name, int64_t place) {
  database.run("DELETE FROM history WHERE name = ? AND place > ?", name, place);
}

void make_live(Database& database, const std::string& name, int64_t version) {
  database.run("UPDATE versions SET traffic = (version = ?) WHERE name = ?", version, name);
  database.run("UPDATE names SET version = ? WHERE name = ?", version, name);
  if (top(database, name) == version) return;
  const int64_t place = database.integer("SELECT max(place) FROM history WHERE name = ?", name) + 1;
  database.run("INSERT INTO history VALUES (?, ?, ?)", name, place, version);
  database.run("DELETE FROM history WHERE name = ? AND place <= ?", name, place - kHistoryDepth);
}

// Drops old versions, except those that answer and those that a rollback would go to.
void prune(Database& database, const std::string& name, int64_t newest) {
  if (newest <= kKeptVersions) return;
  database.run(
      "DELETE FROM versions WHERE name = ? AND version <= ? AND traffic = 0 AND version NOT IN (?, ?)", name,
      newest - kKeptVersions, top(database, name),
      version_at(database, name, place_below_top(database, name)));
  database.run(
      "DELETE FROM history WHERE name = ?1 AND version NOT IN (SELECT version FROM versions WHERE name = ?1)",
      name);
}

// Adds the pattern's matches to `names`, which keeps the first `limit`. Only names with the pattern's prefix
// are read.
void find_names(Database& database, const std::string& pattern, const std::string& after, size_t limit,
                const NameFilter& filter, std::set<std::string>& names) {
  const std::string prefix = pattern.substr(0, pattern.find('*'));
  Statement rows =
      database.query("SELECT name FROM names WHERE name >= ? ORDER BY name", std::max(prefix, after));
  for (size_t found = 0; found < limit && rows.next();) {
    std::string name = rows.text(0);
    if (prefix == pattern ? name != prefix : !name.starts_with(prefix)) return;
    if (names.size() >= limit && name > *names.rbegin()) return;
    if (name == after || (filter.admits && !filter.admits(name))) continue;
    ++found;
    names.insert(std::move(name));
    if (names.size() > limit) names.erase(*names.rbegin());
  }
}

}  // namespace

std::vector<StoredVersion> live(Database& database, const std::string& name) {
  return select(database, "n.name = ? AND v.traffic > 0 ORDER BY v.version", name);
}

std::vector<StoredVersion> kept(Database& database, const std::string& name) {
  return select(database, "n.name = ? ORDER BY v.version DESC", name);
}

std::vector<StoredVersion> must_have(Database& database, const std::string& name) {
  auto versions = kept(database, name);
  if (versions.empty()) fail(ErrorKind::not_found, "no adapter is named '{}'", name);
  return versions;
}

StoredVersion version_of(Database& database, const std::string& name, int64_t version) {
  for (StoredVersion& each : must_have(database, name)) {
    if (each.version == version) return std::move(each);
  }
  fail(ErrorKind::not_found, "'{}' has no version {}", name, version);
}

std::vector<StoredVersion> list(Database& database, const std::string& after, size_t limit,
                                const NameFilter& filter) {
  constexpr std::string_view kShown =
      "v.version = iif(n.version > 0, n.version, (SELECT max(version) FROM versions WHERE name = n.name))";
  if (std::ranges::count(filter.patterns, "*") > 0) {
    return select(database, fmt::format("n.name > ? AND {} ORDER BY n.name LIMIT ?", kShown), after,
                  static_cast<int64_t>(limit));
  }
  std::set<std::string> names;
  for (const std::string& pattern : filter.patterns)
    find_names(database, pattern, after, limit, filter, names);
  return select(database,
                fmt::format("n.name IN (SELECT value FROM json_each(?)) AND {} ORDER BY n.name", kShown),
                Json(names).dump());
}

int64_t add(Database& database, const NewVersion& version) {
  const std::string& name = version.name;
  const int64_t newest = database.integer("SELECT max(version) FROM versions WHERE name = ?", name);
  if (newest > 0 && version.placing == Placing::first)
    fail(ErrorKind::conflict, "an adapter named '{}' exists already", name);

  int64_t number = 0;
  if (version.placing == Placing::replace) {
    for (const StoredVersion& each : live(database, name)) {
      if (each.content == version.content->content) number = each.version;
    }
  }
  if (number == 0) {
    number = newest + 1;
    database.run("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, '', 0)", name, number,
                 version.content->content, version.source, static_cast<int64_t>(version.content->bytes),
                 int64_t{std::time(nullptr)});
    database.run("INSERT OR IGNORE INTO names VALUES (?, 0)", name);
  }
  if (!version.note.empty())
    database.run("UPDATE versions SET note = ? WHERE name = ? AND version = ?", version.note, name, number);
  if (version.placing != Placing::stage) make_live(database, name, number);
  prune(database, name, number);
  return number;
}

int64_t roll_back(Database& database, const std::string& name, int64_t version) {
  must_have(database, name);
  int64_t place = 0;
  if (version != 0) {
    version_of(database, name, version);
    place = database.integer("SELECT max(place) FROM history WHERE name = ? AND version = ?", name, version);
  } else if (live(database, name).size() > 1) {
    version = top(database, name);
  } else {
    place = place_below_top(database, name);
    version = version_at(database, name, place);
  }
  if (version == 0) fail(ErrorKind::not_found, "'{}' has no earlier version", name);
  if (place != 0) pop_above(database, name, place);
  make_live(database, name, version);
  return version;
}

void set_traffic(Database& database, const std::string& name, const Traffic& weights) {
  constexpr double kMaxWeight = 1e9;
  double total = 0;
  Traffic split;
  for (const auto& [version, weight] : weights) {
    version_of(database, name, version);
    if (!(weight >= 0 && weight <= kMaxWeight))
      refuse("a weight must be from 0 to {:g}, not {:g}", kMaxWeight, weight);
    if (weight > 0) total += split[version] = weight;
  }
  if (split.empty()) refuse("at least one version needs a weight above 0");
  if (split.size() > kMaxVersionsInSplit) refuse("a split has at most {} versions", kMaxVersionsInSplit);
  if (split.size() == 1) return make_live(database, name, split.begin()->first);

  database.run("UPDATE versions SET traffic = 0 WHERE name = ?", name);
  for (const auto& [version, weight] : split)
    database.run("UPDATE versions SET traffic = ? WHERE name = ? AND version = ?", weight / total, name,
                 version);
  int64_t current = top(database, name);
  if (!split.contains(current))
    current = std::ranges::max_element(split, {}, &Traffic::value_type::second)->first;
  database.run("UPDATE names SET version = ? WHERE name = ?", current, name);
}

void remove(Database& database, const std::string& name) {
  for (const char* table : {"versions", "history", "names"})
    database.run(fmt::format("DELETE FROM {} WHERE name = ?", table), name);
}

}  // namespace troupe::releases
