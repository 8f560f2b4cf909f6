// Where a store's contents lie, and when they go.

#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/store/disk.h"
#include "runtime/store/store_state.h"

namespace troupe {
namespace {

void remove_file(const StoreLayout& layout, const std::string& content) {
  std::error_code ignored;
  std::filesystem::remove(layout.file_of(content), ignored);
}

}  // namespace

std::string Store::State::object_for(const std::string& content) {
  if (!has_objects) return {};
  return catalogue.look_up([&](Database& database) { return object_of(database, content); });
}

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
    sync_folder(state_->layout.file_of(content).parent_path());  // its writer may not have synced yet
  } catch (const Error&) {
    write_durably(state_->layout.file_of(content), bytes, state_->layout.incoming());
  }
  return lease;
}

ContentLease Store::lease(const std::string& content) {
  // Leased before it is looked up, so that no collection falls in between.
  const ContentLease guard = state_->leases->take(content, 0);
  std::error_code missing;
  uint64_t bytes = std::filesystem::file_size(state_->layout.file_of(content), missing);
  if (missing) {
    bytes = !state_->has_objects ? 0 : catalogue().look_up([&](Database& database) {
      return database.integer("SELECT bytes FROM objects WHERE hash = ?", content);
    });
  }
  if (!guard || (missing && bytes == 0))
    fail(ErrorKind::not_found, "the adapter store has no content {}", content);
  return state_->leases->take(content, bytes);
}

SharedBytes Store::read(const std::string& content) const {
  try {
    return state_->layout.read_content(content);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found || !state_->has_objects) throw;
    if (const std::string object = state_->object_for(content); !object.empty()) {
      if (!state_->bucket)
        fail(ErrorKind::unavailable, "the adapter is in a bucket, and the key 'store_bucket' names none");
      return state_->bucket->get(object, content);
    }
    if (lacks(content))
      fail(ErrorKind::unavailable,
           "content {:.12} is not on this head's disk, and no other head has sent it yet", content);
    return state_->layout.read_content(content);  // it may have just arrived
  }
}

bool Store::lacks(const std::string& content) const {
  const auto is_named = [&](Database& database) {
    return database.integer("SELECT uses FROM contents WHERE hash = ?", content) > 0;
  };
  return !state_->layout.has_file(content) && state_->catalogue.look_up(is_named) &&
         state_->object_for(content).empty();
}

bool Store::has_bucket() const { return state_->bucket.has_value(); }

void Store::move_to_bucket(const ContentLease& lease) {
  const std::string& content = lease->content;
  const SharedBytes bytes = read(content);
  // An object that exists already is written again, which repairs it.
  const std::string known = state_->object_for(content);
  const std::string object = known.empty() ? BucketContents::new_object_name(content) : known;
  state_->bucket->put(object, bytes.view);
  std::string recorded;
  try {
    recorded = catalogue().write([&](Database& database) {
      database.run("INSERT OR IGNORE INTO objects VALUES (?, ?, ?)", content,
                   static_cast<int64_t>(bytes.view.size()), object);
      return object_of(database, content);
    });
  } catch (const Journal::Closed&) {
    if (known.empty()) state_->bucket->remove(object);
    throw;
  }
  if (recorded != object) state_->bucket->remove(object);  // another thread was faster
  state_->bucket->keep_at_hand(recorded, bytes);
  remove_file(state_->layout, content);
}

std::vector<std::string> Store::named_outside_bucket() const {
  return state_->catalogue.scan([](Database& database) {
    return database.texts(
        "SELECT hash FROM contents WHERE uses > 0 AND hash NOT IN (SELECT hash FROM objects)");
  });
}

void Store::drop_files_in_bucket() {
  std::error_code none;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(state_->layout.contents(), none)) {
    if (!state_->object_for(entry.path().filename()).empty())
      remove_file(state_->layout, entry.path().filename());
  }
}

std::vector<std::string> Store::unused() const {
  return state_->catalogue.look_up(
      [](Database& database) { return database.texts("SELECT hash FROM contents WHERE uses = 0"); });
}

// Call it with all writes stopped. Adds to `objects` those that the caller must then delete from the bucket.
std::vector<std::string> Store::State::collect(std::vector<std::string> unused,
                                               std::vector<std::string>& objects) {
  const Descriptor no_backup = try_lock_file(layout.collection_lock());
  if (!no_backup) return {};

  leases->condemn(unused);
  // Allows leases again when this function ends, also if it throws.
  const std::shared_ptr<void> pardon(nullptr, [this](void*) {
    std::vector<std::string> none;
    leases->condemn(none);
  });
  // The files go before their rows: on a full disk, that makes room for the commit.
  for (const std::string& content : unused) remove_file(layout, content);
  catalogue.write([&](Database& database) {
    for (const std::string& content : unused) {
      database.run("DELETE FROM contents WHERE hash = ?", content);
      if (!bucket) continue;
      for (std::string& object : database.texts("DELETE FROM objects WHERE hash = ? RETURNING name", content))
        objects.push_back(std::move(object));
    }
    return true;
  });
  catalogue.set_room_aside();
  return unused;
}

std::vector<std::string> Store::collect() {
  std::vector<std::string> objects;
  auto alone = catalogue().stop_writes();
  std::vector<std::string> candidates = unused();
  // So that the change stays within what etcd takes at once.
  constexpr size_t kMostObjects = 2000;
  if (has_bucket() && candidates.size() > kMostObjects) candidates.resize(kMostObjects);
  std::vector<std::string> collected = state_->collect(std::move(candidates), objects);
  alone.unlock();
  for (const std::string& object : objects) state_->bucket->remove(object);
  return collected;
}

std::vector<std::string> Store::collect_copies(const std::function<bool(const std::string&)>& may_go) {
  const auto alone = catalogue().stop_writes();
  std::vector<std::string> candidates = unused(), no_objects;
  std::erase_if(candidates, [&](const std::string& content) {
    return !may_go(content) || !state_->object_for(content).empty();
  });
  return state_->collect(std::move(candidates), no_objects);
}

}  // namespace troupe
