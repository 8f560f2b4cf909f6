#pragma once

// The cluster's only durable state: names → versions → content. docs/store.md has the format.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

inline constexpr int kStoreFormat = 1;
inline constexpr size_t kMaxAdapterNameBytes = 512;
inline constexpr int kKeptVersions = 10;  // of each name, for rolling back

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
};

// Keeps content from being collected until its last copy is dropped, on any thread.
struct LeasedContent {
  std::string content;
  uint64_t bytes = 0;
};
using ContentLease = std::shared_ptr<const LeasedContent>;

struct StoreTotals {
  uint64_t names = 0;
  uint64_t contents = 0;
  uint64_t bytes = 0;
};

// Any thread may call it. A change is on disk when its call returns; one that throws (unavailable, for a
// full disk) has changed nothing. find, list, versions and lease never wait for a write to the disk.
class Store {
 public:
  // Creates the folder or opens it. Refuses a newer format, and a store that another process holds.
  explicit Store(const std::filesystem::path& folder);
  ~Store();

  // Stores content without a name. It lasts while it is leased or named. Repairs a corrupt copy.
  ContentLease put(std::string_view bytes);
  // Throws not_found.
  ContentLease lease(const std::string& content);
  // Throws not_found, or internal if the file doesn't match its hash.
  std::string read(const std::string& content) const;

  // Points `name` at the content, as a new version. A taken name is a conflict unless `replace` is set.
  // Replacing content with itself makes no new version.
  StoredVersion add(const std::string& name, const ContentLease& content, const std::string& source,
                    bool replace);
  // Points `name` at a kept version; 0: the one before the current. Throws not_found.
  StoredVersion roll_back(const std::string& name, int64_t version = 0);
  // Forgets the name and returns the versions that it had. Throws not_found.
  std::vector<StoredVersion> remove(const std::string& name);

  std::optional<StoredVersion> find(const std::string& name) const;
  // The current versions of up to `limit` names that sort, by bytes, behind `after`.
  std::vector<StoredVersion> list(const std::string& after, size_t limit) const;
  // Newest first. Throws not_found.
  std::vector<StoredVersion> versions(const std::string& name) const;
  // Whether any name points at this content now. If none does, caches may drop it.
  bool is_current(const std::string& content) const;
  StoreTotals totals() const;

  // Deletes the content that no kept version and no lease uses, and returns its hashes.
  // Cheap when there is none.
  std::vector<std::string> collect();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Copies a store, which another process may be changing, into a new folder that is a store itself.
// Checks every file against its hash.
StoreTotals back_up_store(const std::filesystem::path& folder, const std::filesystem::path& destination);

}  // namespace troupe
