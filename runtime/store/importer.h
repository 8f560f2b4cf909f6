#pragma once

// Turns a source (a folder, hf://owner/name[/subfolder][@revision] or s3://bucket/prefix) into content.

#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/adapter/import.h"
#include "runtime/model/architecture.h"

namespace troupe {

// Which sources a caller may name.
struct SourceAccess {
  bool confined = false;  // a path must lie within adapter_dirs
  // If set, it must admit one of a source's spellings. A folder's are its real path, and that path from each
  // of adapter_dirs. A hub id's are with and without hf://, and with and without its revision.
  std::function<bool(const std::string&)> admits;
};

// A quarter of the memory that this process may use, and at most kMaxContentBytes.
size_t largest_importable_bytes();

struct ImporterOptions {
  std::vector<std::filesystem::path> adapter_dirs;
  std::filesystem::path scratch;                      // for uploads
  std::string adapter_dirs_setting = "adapter_dirs";  // what a refusal tells the user to set
  std::string model;  // the base's hub id or folder, for a warning if an adapter names another
  size_t max_bytes = largest_importable_bytes();
};

// Keeps other threads' large imports waiting, since several together could exhaust memory.
using ImportTurn = std::unique_lock<std::recursive_mutex>;

struct Imported {
  AdapterContent content;
  std::string source;  // for the catalogue: an absolute path, a URL or "upload"
  std::vector<std::string> warnings;
  ImportTurn turn;  // so it must end on the thread that imported it
};

// Any thread may call it. Imports block on the disk and the network.
class Importer {
 public:
  Importer(Architecture base, ImporterOptions options);

  // Throws forbidden for a source that `access` doesn't allow, not_found if there is nothing at the source,
  // and invalid for an adapter that can't be served.
  Imported import_source(const std::string& source, const SourceAccess& access) const;
  // An adapter's files, by name.
  Imported import_files(std::map<std::string, SharedBytes> files) const;

  // The subfolder of adapter_dirs that has this name, if any. Import it as confined, since it may be a link.
  std::optional<std::string> find_by_name(const std::string& name) const;

  void set_adapter_dirs(std::vector<std::filesystem::path> dirs);

  // Refuses a blend that would be larger than an import may be. Call it before the parts are read.
  ImportTurn begin_blend(size_t bytes_of_parts) const;

 private:
  std::vector<std::filesystem::path> adapter_dirs() const;
  ImportTurn turn_for(size_t bytes) const;
  Imported import_folder(const AdapterFolder& folder, const std::string& source) const;

  Architecture base_;
  ImporterOptions options_;
  mutable std::mutex dirs_mutex_;  // guards options_.adapter_dirs
  mutable std::recursive_mutex large_import_;
};

}  // namespace troupe
