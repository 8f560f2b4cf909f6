#pragma once

// The cluster's only durable state: names → versions → content. docs/store.md has the format.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/common/spool.h"
#include "runtime/store/catalogue.h"

namespace troupe {

inline constexpr size_t kMaxNoteBytes = 4096;
inline constexpr size_t kMaxAdapterNameBytes = 512;
inline constexpr int kKeptVersions = 10;  // of each name; older ones stay if they answer or answered last

// Refuses an empty or overlong name, control characters and malformed UTF-8.
void check_adapter_name(std::string_view name);

struct StoredVersion {
  std::string name;
  int64_t version = 0;  // from 1
  std::string content;  // SHA-256, in hexadecimal
  std::string source;
  uint64_t bytes = 0;
  int64_t created = 0;  // Unix time
  bool current = true;  // the name points at it
  std::string note;
  double traffic = 1;  // its share of the name's requests
};

// Keeps content from being collected until its last copy is dropped, on any thread.
struct LeasedContent {
  std::string content;
  uint64_t bytes = 0;
};
using ContentLease = std::shared_ptr<const LeasedContent>;

enum class Placing {
  first,    // a taken name is a conflict
  replace,  // it answers alone from now on. Content that answers already gets no new version.
  stage,    // it answers nothing yet
};

struct NewVersion {
  std::string name;
  ContentLease content;
  std::string source;
  Placing placing = Placing::first;
  std::string note;
};

using Traffic = std::map<int64_t, double>;  // weights, by version

// A pattern selects one name, or the names that begin with the text before its first `*`. `admits` chooses
// among those. A pattern that is `*` alone lists every name, without asking `admits`.
struct NameFilter {
  std::vector<std::string> patterns = {"*"};
  std::function<bool(const std::string&)> admits;
};

struct StoreOptions {
  bool with_etcd = false;  // then its catalogue gets a journal, and other heads have its content too
  std::string bucket;      // s3://BUCKET/PREFIX, or empty
};

// Any thread may call it. A change is on disk when its call returns; one that throws (unavailable, for a
// full disk) has changed nothing. What only reads never waits for a write to the disk.
class Store {
 public:
  // Creates the folder or opens it. Refuses a newer format, and a store that another process holds.
  explicit Store(const std::filesystem::path& folder, const StoreOptions& options = {});
  ~Store();

  // Stores content without a name. It lasts while it is leased or named. Repairs a corrupt copy.
  ContentLease put(std::string_view bytes);
  // Throws not_found.
  ContentLease lease(const std::string& content);
  // Throws not_found, or internal if the file doesn't match its hash.
  SharedBytes read(const std::string& content) const;

  // All but add() throw not_found for an unknown name or version.
  StoredVersion add(const NewVersion& version, const Author& author = {});
  // Makes a kept version live. With 0 that ends a split, or else goes to the one that was live before.
  StoredVersion roll_back(const std::string& name, int64_t version = 0, const Author& author = {});
  // A single weight makes that version live. Returns versions().
  std::vector<StoredVersion> set_traffic(const std::string& name, const Traffic& weights,
                                         const Author& author = {});
  StoredVersion annotate(const std::string& name, int64_t version, const std::string& note,
                         const Author& author = {});
  // Forgets the name and returns the versions that it had. It works on a full disk.
  std::vector<StoredVersion> remove(const std::string& name, const Author& author = {});

  // The current version. Of a split, that is one of those in it.
  std::optional<StoredVersion> find(const std::string& name) const;
  // Those that answer, oldest first. None if the name is unknown, or has only staged ones.
  std::vector<StoredVersion> live(const std::string& name) const;
  // Newest first. None if the name is unknown.
  std::vector<StoredVersion> kept(const std::string& name) const;
  // These two throw not_found.
  std::vector<StoredVersion> versions(const std::string& name) const;
  StoredVersion version(const std::string& name, int64_t number) const;
  // The current version, or else the newest, of up to `limit` names that sort, by bytes, behind `after`.
  std::vector<StoredVersion> list(const std::string& after, size_t limit,
                                  const NameFilter& filter = {}) const;
  // Whether this content answers for any name now. If not, caches may drop it.
  bool is_current(const std::string& content) const;
  StoreTotals totals() const;

  // Deletes the content that no kept version and no lease uses, and returns its hashes.
  // Cheap when there is none.
  std::vector<std::string> collect();
  // The same for a head that doesn't lead. It deletes only what `may_go` allows, and leaves the bucket alone.
  std::vector<std::string> collect_copies(const std::function<bool(const std::string&)>& may_go);
  // What would be collected, were it not leased.
  std::vector<std::string> unused() const;

  bool has_bucket() const;
  // Moves the content from this disk to the bucket.
  void move_to_bucket(const ContentLease& lease);
  // The contents of all kept versions, except those in a bucket.
  std::vector<std::string> named_outside_bucket() const;
  // Whether a kept version has this content, and it is neither on this disk nor in the bucket.
  bool lacks(const std::string& content) const;
  // Deletes the files that another head has moved to the bucket.
  void drop_files_in_bucket();

  Catalogue& catalogue();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

struct BackupSources {
  std::string bucket;
  // With etcd: brings a copy of the catalogue up to date. It may use the folder.
  std::function<void(Database&, const std::filesystem::path&)> catch_up;
};

// Copies a store, which another process may be changing, into a new folder that is a store itself.
// Checks every file against its hash. The copy needs neither etcd nor a bucket.
StoreTotals back_up_store(const std::filesystem::path& folder, const std::filesystem::path& destination,
                          const BackupSources& sources = {});

}  // namespace troupe
