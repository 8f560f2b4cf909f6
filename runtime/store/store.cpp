#include "runtime/store/store.h"

#include <utf8proc.h>

#include "runtime/common/error.h"
#include "runtime/store/disk.h"
#include "runtime/store/releases.h"
#include "runtime/store/store_state.h"

namespace troupe {
namespace {

std::string describe(const StoredVersion& version) {
  return fmt::format("version {}, {:.12}, from {}", version.version, version.content, version.source);
}

void check_note(const std::string& note) {
  if (note.size() > kMaxNoteBytes)
    throw Error(ErrorKind::invalid, fmt::format("a note may have {} bytes", kMaxNoteBytes), "note");
}

Descriptor own_store(const StoreLayout& layout) {
  create_folders_durably(layout.incoming());
  Descriptor lock = try_lock_file(layout.owner_lock());
  if (!lock) {
    fail(ErrorKind::conflict, "the adapter store in {} is in use by another process",
         layout.catalogue().parent_path().string());
  }
  // What a crash left half written.
  for (const auto& entry : std::filesystem::directory_iterator(layout.incoming())) {
    std::filesystem::remove_all(entry);
  }
  return lock;
}

}  // namespace

void check_adapter_name(std::string_view name) {
  if (name.empty()) refuse("an adapter's name can't be empty");
  if (name.size() > kMaxAdapterNameBytes) {
    refuse("an adapter's name has {} bytes; the limit is {}", name.size(), kMaxAdapterNameBytes);
  }
  while (!name.empty()) {
    utf8proc_int32_t character = 0;
    const auto length =
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(name.data()), name.size(), &character);
    if (length < 0) refuse("an adapter's name must be UTF-8");
    if (utf8proc_category(character) == UTF8PROC_CATEGORY_CC) {
      refuse("an adapter's name can't hold control characters");
    }
    name.remove_prefix(length);
  }
}

Store::State::State(const std::filesystem::path& folder, const StoreOptions& options)
    : layout(folder),
      owner(own_store(layout)),
      catalogue(layout),
      has_objects(options.with_etcd || !options.bucket.empty()) {
  if (!options.bucket.empty()) bucket.emplace(options.bucket, layout.incoming());
  catalogue.write_directly([&](Database& database) {
    const auto refuse_without = [&](const char* key, const char* table) {
      if (!database.has_table(table) || database.integer(fmt::format("SELECT 1 FROM {}", table)) == 0) return;
      refuse(
          "the adapter store in {0} is not whole without the key '{1}'. To do without, keep the key for now, "
          "run `cluster backup`, and put the backup in the store's place",
          folder.string(), key);
    };
    if (!options.with_etcd) refuse_without("etcd", "replica");
    if (!bucket) refuse_without("store_bucket", "objects");
    if (has_objects) add_optional_tables(database, options.with_etcd);
  });
}

Store::Store(const std::filesystem::path& folder, const StoreOptions& options)
    : state_(std::make_shared<State>(folder, options)) {}

Store::~Store() = default;

Catalogue& Store::catalogue() { return state_->catalogue; }

StoredVersion Store::add(const NewVersion& version, const Author& author) {
  check_adapter_name(version.name);
  check_note(version.note);
  return catalogue().write([&](Database& database) {
    StoredVersion added = releases::version_of(database, version.name, releases::add(database, version));
    const char* action = version.placing == Placing::stage ? "stage" : added.version == 1 ? "add" : "replace";
    catalogue().audit(author, action, version.name, describe(added));
    return added;
  });
}

StoredVersion Store::roll_back(const std::string& name, int64_t version, const Author& author) {
  return catalogue().write([&](Database& database) {
    StoredVersion live = releases::version_of(database, name, releases::roll_back(database, name, version));
    catalogue().audit(author, "rollback", name, "to " + describe(live));
    return live;
  });
}

std::vector<StoredVersion> Store::set_traffic(const std::string& name, const Traffic& weights,
                                              const Author& author) {
  return catalogue().write([&](Database& database) {
    releases::set_traffic(database, name, weights);
    std::vector<std::string> shares;
    for (const StoredVersion& each : releases::live(database, name))
      shares.push_back(fmt::format("version {}: {:.3g}%", each.version, 100 * each.traffic));
    catalogue().audit(author, "traffic", name, fmt::to_string(fmt::join(shares, ", ")));
    return releases::kept(database, name);
  });
}

StoredVersion Store::annotate(const std::string& name, int64_t version, const std::string& note,
                              const Author& author) {
  check_note(note);
  return catalogue().write([&](Database& database) {
    database.run("UPDATE versions SET note = ? WHERE name = ? AND version = ?", note, name, version);
    catalogue().audit(author, "note", name, fmt::format("version {}: {}", version, note));
    return releases::version_of(database, name, version);
  });
}

std::vector<StoredVersion> Store::remove(const std::string& name, const Author& author) {
  const auto erase = [&](Database& database) {
    auto versions = releases::must_have(database, name);
    releases::remove(database, name);
    catalogue().audit(author, "remove", name, "up to " + describe(versions.front()));
    return versions;
  };
  // On a full disk it tries again with the reserved room, which no other write may take meanwhile.
  const auto alone = catalogue().stop_writes();
  try {
    return catalogue().write(erase);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable || error.field() == Journal::kAtFault ||
        !catalogue().give_room_back())
      throw;
  }
  return catalogue().write(erase);
}

std::optional<StoredVersion> Store::find(const std::string& name) const {
  for (StoredVersion& version : live(name)) {
    if (version.current) return std::move(version);
  }
  return std::nullopt;
}

std::vector<StoredVersion> Store::live(const std::string& name) const {
  return state_->catalogue.look_up([&](Database& database) { return releases::live(database, name); });
}

std::vector<StoredVersion> Store::kept(const std::string& name) const {
  return state_->catalogue.look_up([&](Database& database) { return releases::kept(database, name); });
}

std::vector<StoredVersion> Store::versions(const std::string& name) const {
  return state_->catalogue.look_up([&](Database& database) { return releases::must_have(database, name); });
}

StoredVersion Store::version(const std::string& name, int64_t number) const {
  return state_->catalogue.look_up(
      [&](Database& database) { return releases::version_of(database, name, number); });
}

std::vector<StoredVersion> Store::list(const std::string& after, size_t limit,
                                       const NameFilter& filter) const {
  return state_->catalogue.scan(
      [&](Database& database) { return releases::list(database, after, limit, filter); });
}

bool Store::is_current(const std::string& content) const {
  return state_->catalogue.look_up([&](Database& database) {
    return database.integer("SELECT 1 FROM versions WHERE content = ? AND traffic > 0", content) != 0;
  });
}

StoreTotals Store::totals() const { return state_->catalogue.look_up(read_totals); }

}  // namespace troupe
