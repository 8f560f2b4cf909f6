#include <thread>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/store/bucket_contents.h"
#include "runtime/store/disk.h"
#include "runtime/store/layout.h"
#include "runtime/store/store.h"

namespace troupe {
namespace {

Descriptor suspend_collection(const StoreLayout& store) {
  for (int attempt = 0; attempt < 600; ++attempt) {
    if (Descriptor lock = try_lock_file(store.collection_lock())) return lock;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  fail(ErrorKind::unavailable, "another backup of this store is running");
}

// On a head that doesn't lead, a new content's file arrives a moment after its name.
void await_file(const StoreLayout& store, const std::string& content) {
  for (int attempt = 0; attempt < 600; ++attempt) {
    if (store.has_file(content)) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  fail(ErrorKind::unavailable,
       "this head lacks content {:.12}; let it run until it has all, or back up another head", content);
}

StoreTotals copy_store(const StoreLayout& from, const StoreLayout& to, const BackupSources& sources) {
  const Descriptor suspended = suspend_collection(from);
  create_folders_durably(to.incoming());
  const auto snapshot = to.incoming() / "snapshot";
  from.open_catalogue().run("VACUUM INTO ?", snapshot.string());

  Database catalogue(snapshot);
  if (sources.catch_up) sources.catch_up(catalogue, to.incoming());
  catalogue.run("DELETE FROM contents WHERE uses = 0");
  std::optional<BucketContents> bucket;
  if (!sources.bucket.empty()) bucket.emplace(sources.bucket, to.incoming());
  const bool has_objects = catalogue.has_table("objects");
  for (const std::string& content : catalogue.texts("SELECT hash FROM contents")) {
    const std::string object = has_objects ? object_of(catalogue, content) : "";
    if (!object.empty() && !bucket)
      refuse("the store's content is in a bucket, and the key 'store_bucket' names none");
    if (object.empty() && sources.catch_up) await_file(from, content);
    const SharedBytes bytes = object.empty() ? from.read_content(content) : bucket->get(object, content);
    write_durably(to.file_of(content), bytes.view, to.incoming());
  }
  catalogue.run_script("DROP TABLE IF EXISTS objects; DROP TABLE IF EXISTS replica");
  // Last, so that a folder with a catalogue is a whole backup.
  write_durably(to.catalogue(), MappedFile(snapshot).bytes(), to.incoming());
  return read_totals(catalogue);
}

}  // namespace

StoreTotals back_up_store(const std::filesystem::path& folder, const std::filesystem::path& destination,
                          const BackupSources& sources) {
  const StoreLayout from(folder);
  const StoreLayout to(destination);
  if (!std::filesystem::exists(from.catalogue())) {
    fail(ErrorKind::not_found, "there is no adapter store in {}", folder.string());
  }
  if (std::filesystem::exists(destination) && !std::filesystem::is_empty(destination)) {
    fail(ErrorKind::conflict, "{} is not empty; a backup needs a new folder", destination.string());
  }
  const StoreTotals totals = copy_store(from, to, sources);
  std::filesystem::remove_all(to.incoming());
  return totals;
}

}  // namespace troupe
