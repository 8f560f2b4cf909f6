#include "runtime/store/store.h"

#include <utf8proc.h>

#include <ctime>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/store/disk.h"
#include "runtime/store/layout.h"

namespace troupe {
namespace {

template <class... Parameters>
std::vector<StoredVersion> select_versions(Database& database, std::string_view condition,
                                           const Parameters&... parameters) {
  Statement rows = database.query(
      fmt::format("SELECT n.name, v.version, v.content, v.source, v.bytes, v.created, v.version = n.version "
                  "FROM names n CROSS JOIN versions v ON v.name = n.name WHERE {}",
                  condition),
      parameters...);
  std::vector<StoredVersion> versions;
  while (rows.next()) {
    versions.push_back({rows.text(0), rows.integer(1), rows.text(2), rows.text(3),
                        static_cast<uint64_t>(rows.integer(4)), rows.integer(5), rows.integer(6) != 0});
  }
  return versions;
}

std::optional<StoredVersion> current_version(Database& database, const std::string& name) {
  const auto found = select_versions(database, "n.name = ? AND v.version = n.version", name);
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

std::vector<StoredVersion> kept_versions(Database& database, const std::string& name) {
  auto versions = select_versions(database, "n.name = ? ORDER BY v.version DESC", name);
  if (versions.empty()) fail(ErrorKind::not_found, "no adapter is named '{}'", name);
  return versions;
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

Database open_for_writing(const StoreLayout& layout) {
  Database database = layout.open_catalogue();
  database.run("PRAGMA journal_mode = WAL");  // so that readers never wait
  return database;
}

// Counts leases, which may outlive the store.
class Leases : public std::enable_shared_from_this<Leases> {
 public:
  // Empty if the content is being collected.
  ContentLease take(const std::string& content, uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (condemned_.contains(content)) return nullptr;
    ++counts_[content];
    return {new LeasedContent{content, bytes}, [self = shared_from_this()](const LeasedContent* lease) {
              const std::unique_ptr<const LeasedContent> owned(lease);
              const std::lock_guard lock(self->mutex_);
              if (--self->counts_[lease->content] == 0) self->counts_.erase(lease->content);
            }};
  }

  // Drops the leased ones from `contents`. The rest can't be leased until the next call.
  void condemn(std::vector<std::string>& contents) {
    const std::lock_guard lock(mutex_);
    std::erase_if(contents, [&](const std::string& content) { return counts_.contains(content); });
    condemned_ = {contents.begin(), contents.end()};
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, int> counts_;
  std::unordered_set<std::string> condemned_;
};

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

struct Store::State {
  explicit State(const std::filesystem::path& folder)
      : layout(folder),
        owner(own_store(layout)),
        writer(open_for_writing(layout)),
        reader(layout.catalogue()) {}

  // Both run `work` with a connection of their own; write() in one transaction.
  template <class Work>
  auto read(Work work) {
    const std::lock_guard lock(reader_mutex);
    return work(reader);
  }
  template <class Work>
  auto write(Work work) {
    const std::lock_guard lock(writer_mutex);
    Transaction transaction(writer);
    auto result = work(writer);
    transaction.commit();
    return result;
  }

  StoreLayout layout;
  Descriptor owner;
  std::mutex writer_mutex;
  Database writer;
  std::mutex reader_mutex;
  Database reader;
  std::shared_ptr<Leases> leases = std::make_shared<Leases>();
};

Store::Store(const std::filesystem::path& folder) : state_(std::make_shared<State>(folder)) {}

Store::~Store() = default;

ContentLease Store::put(std::string_view bytes) {
  const std::string content = sha256_hex(bytes);
  // The row comes before the file, so that collection finds whatever a crash leaves.
  ContentLease lease = state_->write([&](Database& database) {
    database.run("INSERT OR IGNORE INTO contents (hash, bytes) VALUES (?, ?)", content,
                 static_cast<int64_t>(bytes.size()));
    return state_->leases->take(content, bytes.size());
  });
  try {
    state_->layout.read_content(content);
    sync_folder(state_->layout.file_of(content).parent_path());  // its writer may not have come so far
  } catch (const Error&) {
    write_durably(state_->layout.file_of(content), bytes, state_->layout.incoming());
  }
  return lease;
}

ContentLease Store::lease(const std::string& content) {
  // Leased before it is looked up, so that no collection falls in between.
  const ContentLease guard = state_->leases->take(content, 0);
  std::error_code missing;
  const uint64_t bytes = std::filesystem::file_size(state_->layout.file_of(content), missing);
  if (!guard || missing) fail(ErrorKind::not_found, "the adapter store has no content {}", content);
  return state_->leases->take(content, bytes);
}

std::string Store::read(const std::string& content) const { return state_->layout.read_content(content); }

StoredVersion Store::add(const std::string& name, const ContentLease& content, const std::string& source,
                         bool replace) {
  check_adapter_name(name);
  return state_->write([&](Database& database) {
    if (const auto present = current_version(database, name)) {
      if (!replace) fail(ErrorKind::conflict, "an adapter named '{}' exists already", name);
      if (present->content == content->content) return *present;
    }
    const int64_t version = database.integer("SELECT max(version) FROM versions WHERE name = ?", name) + 1;
    const int64_t now = std::time(nullptr);
    database.run("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?)", name, version, content->content, source,
                 static_cast<int64_t>(content->bytes), now);
    database.run("INSERT INTO names VALUES (?1, ?2) ON CONFLICT DO UPDATE SET version = ?2", name, version);
    database.run("DELETE FROM versions WHERE name = ? AND version <= ?", name, version - kKeptVersions);
    return StoredVersion{name, version, content->content, source, content->bytes, now};
  });
}

StoredVersion Store::roll_back(const std::string& name, int64_t version) {
  return state_->write([&](Database& database) {
    bool follows_current = false;
    for (StoredVersion& kept : kept_versions(database, name)) {
      if (version ? kept.version == version : follows_current) {
        database.run("UPDATE names SET version = ? WHERE name = ?", kept.version, name);
        kept.current = true;
        return kept;
      }
      follows_current = kept.current;
    }
    if (version) fail(ErrorKind::not_found, "'{}' has no version {}", name, version);
    fail(ErrorKind::not_found, "'{}' has no earlier version", name);
  });
}

std::vector<StoredVersion> Store::remove(const std::string& name) {
  return state_->write([&](Database& database) {
    auto versions = kept_versions(database, name);
    database.run("DELETE FROM versions WHERE name = ?", name);
    database.run("DELETE FROM names WHERE name = ?", name);
    return versions;
  });
}

std::optional<StoredVersion> Store::find(const std::string& name) const {
  return state_->read([&](Database& database) { return current_version(database, name); });
}

std::vector<StoredVersion> Store::list(const std::string& after, size_t limit) const {
  return state_->read([&](Database& database) {
    return select_versions(database, "n.name > ? AND v.version = n.version ORDER BY n.name LIMIT ?", after,
                           static_cast<int64_t>(limit));
  });
}

std::vector<StoredVersion> Store::versions(const std::string& name) const {
  return state_->read([&](Database& database) { return kept_versions(database, name); });
}

bool Store::is_current(const std::string& content) const {
  return state_->read([&](Database& database) {
    return database.integer(
               "SELECT 1 FROM versions v CROSS JOIN names n ON n.name = v.name AND n.version = v.version "
               "WHERE v.content = ?",
               content) != 0;
  });
}

StoreTotals Store::totals() const { return state_->read(read_totals); }

std::vector<std::string> Store::collect() {
  const std::lock_guard lock(state_->writer_mutex);
  const Descriptor no_backup = try_lock_file(state_->layout.collection_lock());
  if (!no_backup) return {};

  std::vector<std::string> unused;
  for (Statement rows = state_->writer.query("SELECT hash FROM contents WHERE uses = 0"); rows.next();) {
    unused.push_back(rows.text(0));
  }
  state_->leases->condemn(unused);
  // The files go before their rows: on a full disk, that makes room for the commit.
  for (const std::string& content : unused) {
    std::error_code ignored;
    std::filesystem::remove(state_->layout.file_of(content), ignored);
  }
  std::vector<std::string> none;
  state_->leases->condemn(none);

  Transaction transaction(state_->writer);
  for (const std::string& content : unused)
    state_->writer.run("DELETE FROM contents WHERE hash = ?", content);
  transaction.commit();
  return unused;
}

}  // namespace troupe
