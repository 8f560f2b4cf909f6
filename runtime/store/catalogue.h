#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "runtime/common/error.h"
#include "runtime/store/database.h"
#include "runtime/store/layout.h"

namespace troupe {

// Who makes a change. Every change leaves a line in the audit table, in its own transaction.
struct Author {
  std::string who;
  std::string via;
};

// When several heads share the catalogue, each change goes to this log before it is committed here.
class Journal {
 public:
  // The `field` of the Errors that append() throws.
  static constexpr char kAtFault[] = "etcd";

  // Thrown if the change was not even tried. After any other failure, it may yet be made.
  struct Closed : Error {
    using Error::Error;
  };

  virtual ~Journal() = default;
  // Runs within the change's transaction, which it undoes by throwing.
  virtual void append(Database& database, const std::string& changes) = 0;
};

// The store's database, for any thread. Each kind of work has a connection of its own, so a look-up waits for
// neither a write nor a long list.
class Catalogue {
 public:
  // Migrates an older format.
  explicit Catalogue(StoreLayout layout);

  template <class Work>
  auto look_up(Work work) {
    const std::lock_guard lock(quick_.mutex);
    return work(quick_.database);
  }
  template <class Work>
  auto scan(Work work) {
    const std::lock_guard lock(slow_.mutex);
    return work(slow_.database);
  }
  // In one transaction.
  template <class Work>
  auto write(Work work) {
    const std::lock_guard lock(writer_.mutex);
    unlogged_.clear();
    Transaction transaction(writer_.database);
    std::optional<Recording> recording;
    if (journal_) recording.emplace(writer_.database, shared_tables());
    auto result = work(writer_.database);
    if (const std::string changes = recording ? recording->changes() : ""; !changes.empty())
      journal_->append(writer_.database, changes);
    transaction.commit();
    log_audit_lines();
    return result;
  }
  // With no transaction and no journal: for the journal's own work.
  template <class Work>
  auto write_directly(Work work) {
    const std::lock_guard lock(writer_.mutex);
    return work(writer_.database);
  }
  // Before any write.
  void set_journal(std::shared_ptr<Journal> journal) { journal_ = std::move(journal); }
  const StoreLayout& layout() const { return layout_; }

  // Only within write().
  void audit(const Author& author, const std::string& action, const std::string& subject,
             const std::string& detail);

  // Holds other threads' writes back while the result lives. This thread may still write.
  std::unique_lock<std::recursive_mutex> stop_writes() { return std::unique_lock(writer_.mutex); }

  // Creates a file that reserves room on the disk, since even a removal must write before it frees anything.
  void set_room_aside() const;
  // Deletes that file. False if there was none.
  bool give_room_back() const;

 private:
  struct Connection {
    Database database;
    std::recursive_mutex mutex;
  };

  void log_audit_lines() const;

  const StoreLayout layout_;
  Connection writer_;
  Connection quick_;
  Connection slow_;
  std::shared_ptr<Journal> journal_;
  std::vector<std::string> unlogged_;
};

}  // namespace troupe
