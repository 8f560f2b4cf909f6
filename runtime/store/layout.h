#pragma once

// The store's format. Later releases must open what this describes.

#include <filesystem>
#include <string>

#include "runtime/store/database.h"
#include "runtime/store/store.h"

namespace troupe {

class StoreLayout {
 public:
  explicit StoreLayout(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::filesystem::path catalogue() const { return folder_ / "catalogue.sqlite"; }
  std::filesystem::path incoming() const { return folder_ / "incoming"; }
  std::filesystem::path owner_lock() const { return folder_ / "owner.lock"; }
  // A backup holds this to keep files from being collected.
  std::filesystem::path collection_lock() const { return folder_ / "collection.lock"; }
  std::filesystem::path file_of(const std::string& content) const;

  // Creates the tables if there are none. Refuses a catalogue of another format.
  Database open_catalogue() const;
  // Checks the bytes against the hash.
  std::string read_content(const std::string& content) const;

 private:
  std::filesystem::path folder_;
};

StoreTotals read_totals(Database& catalogue);

}  // namespace troupe
