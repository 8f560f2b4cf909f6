#include <thread>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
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

StoreTotals copy_store(const StoreLayout& from, const StoreLayout& to) {
  const Descriptor suspended = suspend_collection(from);
  create_folders_durably(to.incoming());
  const auto snapshot = to.incoming() / "snapshot";
  from.open_catalogue().run("VACUUM INTO ?", snapshot.string());

  Database catalogue(snapshot);
  catalogue.run("DELETE FROM contents WHERE uses = 0");
  for (Statement rows = catalogue.query("SELECT hash FROM contents"); rows.next();) {
    write_durably(to.file_of(rows.text(0)), from.read_content(rows.text(0)).view, to.incoming());
  }
  // Last, so that a folder with a catalogue is a whole backup.
  write_durably(to.catalogue(), MappedFile(snapshot).bytes(), to.incoming());
  return read_totals(catalogue);
}

}  // namespace

StoreTotals back_up_store(const std::filesystem::path& folder, const std::filesystem::path& destination) {
  const StoreLayout from(folder);
  const StoreLayout to(destination);
  if (!std::filesystem::exists(from.catalogue())) {
    fail(ErrorKind::not_found, "there is no adapter store in {}", folder.string());
  }
  if (std::filesystem::exists(destination) && !std::filesystem::is_empty(destination)) {
    fail(ErrorKind::conflict, "{} is not empty; a backup needs a new folder", destination.string());
  }
  const StoreTotals totals = copy_store(from, to);
  std::filesystem::remove_all(to.incoming());
  return totals;
}

}  // namespace troupe
