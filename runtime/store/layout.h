#pragma once

// The store's format. Later releases must open what this describes.

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/common/spool.h"
#include "runtime/store/database.h"

namespace troupe {

inline constexpr int kStoreFormat = 2;

struct StoreTotals {
  uint64_t names = 0;
  uint64_t contents = 0;
  uint64_t bytes = 0;
};

class StoreLayout {
 public:
  explicit StoreLayout(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::filesystem::path catalogue() const { return folder_ / "catalogue.sqlite"; }
  std::filesystem::path contents() const { return folder_ / "content"; }
  std::filesystem::path incoming() const { return folder_ / "incoming"; }
  std::filesystem::path owner_lock() const { return folder_ / "owner.lock"; }
  std::filesystem::path reserve() const { return folder_ / "reserve"; }
  // A backup holds this to keep files from being collected.
  std::filesystem::path collection_lock() const { return folder_ / "collection.lock"; }
  std::filesystem::path file_of(const std::string& content) const;

  // Creates format 1's tables if there are none. Refuses a catalogue of a newer format.
  Database open_catalogue() const;
  // Checks the bytes against the hash.
  SharedBytes read_content(const std::string& content) const;
  bool has_file(const std::string& content) const;

 private:
  std::filesystem::path folder_;
};

// To kStoreFormat, in one transaction. A new store is migrated from format 1 too, so all have one schema.
void migrate_catalogue(Database& catalogue);
StoreTotals read_totals(Database& catalogue);

// Adds `objects`, for a store with etcd or a bucket, and with etcd `replica` too.
void add_optional_tables(Database& catalogue, bool with_etcd);
// The tables that are the same on all heads. The others describe one head's own files.
const std::vector<std::string>& shared_tables();

}  // namespace troupe
