#include "runtime/store/store.h"

#include <utf8proc.h>

#include <ctime>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/store/disk.h"
#include "runtime/store/releases.h"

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
      : layout(folder), owner(own_store(layout)), catalogue(layout) {}

  StoreLayout layout;
  Descriptor owner;
  Catalogue catalogue;
  std::shared_ptr<Leases> leases = std::make_shared<Leases>();
};

Store::Store(const std::filesystem::path& folder) : state_(std::make_shared<State>(folder)) {}

Store::~Store() = default;

ContentLease Store::put(std::string_view bytes) {
  const std::string content = sha256_hex(bytes);
  // The row comes before the file, so that collection finds whatever a crash leaves.
  ContentLease lease = catalogue().write([&](Database& database) {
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

SharedBytes Store::read(const std::string& content) const { return state_->layout.read_content(content); }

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
  const auto alone = catalogue().stop_writes();
  try {
    return catalogue().write(erase);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable || !catalogue().give_room_back()) throw;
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

std::vector<std::string> Store::collect() {
  const auto alone = catalogue().stop_writes();
  const Descriptor no_backup = try_lock_file(state_->layout.collection_lock());
  if (!no_backup) return {};

  std::vector<std::string> unused = catalogue().look_up([](Database& database) {
    std::vector<std::string> hashes;
    for (Statement rows = database.query("SELECT hash FROM contents WHERE uses = 0"); rows.next();)
      hashes.push_back(rows.text(0));
    return hashes;
  });
  state_->leases->condemn(unused);
  // The files go before their rows: on a full disk, that makes room for the commit.
  for (const std::string& content : unused) {
    std::error_code ignored;
    std::filesystem::remove(state_->layout.file_of(content), ignored);
  }
  std::vector<std::string> none;
  state_->leases->condemn(none);

  catalogue().write([&](Database& database) {
    for (const std::string& content : unused) database.run("DELETE FROM contents WHERE hash = ?", content);
    return true;
  });
  catalogue().set_room_aside();
  return unused;
}

}  // namespace troupe
