#include "runtime/store/database.h"

#include <sqlite3.h>

#include "runtime/common/error.h"

namespace troupe {
namespace {

int checked(sqlite3* database, int status) {
  if (status == SQLITE_OK || status == SQLITE_ROW || status == SQLITE_DONE) return status;
  const bool may_pass = status == SQLITE_FULL || status == SQLITE_IOERR || status == SQLITE_BUSY;
  fail(may_pass ? ErrorKind::unavailable : ErrorKind::internal, "the adapter store's catalogue: {}",
       sqlite3_errmsg(database));
}

// The session extension leaves no message on the connection.
void check_session(int status) {
  if (status != SQLITE_OK)
    fail(ErrorKind::unavailable, "the adapter store's catalogue: {}", sqlite3_errstr(status));
}

}  // namespace

Statement::Statement(sqlite3* database, std::string_view sql) : handle_(nullptr, sqlite3_finalize) {
  sqlite3_stmt* statement = nullptr;
  checked(database, sqlite3_prepare_v2(database, sql.data(), sql.size(), &statement, nullptr));
  handle_.reset(statement);
}

void Statement::bind(int index, int64_t value) {
  checked(sqlite3_db_handle(handle_.get()), sqlite3_bind_int64(handle_.get(), index, value));
}

void Statement::bind(int index, double value) {
  checked(sqlite3_db_handle(handle_.get()), sqlite3_bind_double(handle_.get(), index, value));
}

void Statement::bind(int index, const std::string& value) {
  checked(sqlite3_db_handle(handle_.get()),
          sqlite3_bind_text(handle_.get(), index, value.data(), value.size(), SQLITE_TRANSIENT));
}

bool Statement::next() {
  return checked(sqlite3_db_handle(handle_.get()), sqlite3_step(handle_.get())) == SQLITE_ROW;
}

int64_t Statement::integer(int column) const { return sqlite3_column_int64(handle_.get(), column); }

double Statement::real(int column) const { return sqlite3_column_double(handle_.get(), column); }

std::string Statement::text(int column) const {
  const unsigned char* text = sqlite3_column_text(handle_.get(), column);
  return {text, text + sqlite3_column_bytes(handle_.get(), column)};
}

Database::Database(const std::filesystem::path& file) : handle_(nullptr, sqlite3_close) {
  sqlite3* database = nullptr;
  const int status = sqlite3_open(file.c_str(), &database);
  handle_.reset(database);
  checked(database, status);
  sqlite3_busy_timeout(database, 10'000);
  run_script("PRAGMA synchronous = FULL");
}

void Database::run_script(const std::string& sql) {
  checked(handle_.get(), sqlite3_exec(handle_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

void Database::replay(std::string changes) {
  // A row that was written before a column was added is recorded with NULL in that column. That looks like a
  // conflict of data, and is none.
  const auto on_conflict = [](void*, int kind, sqlite3_changeset_iter*) {
    return kind == SQLITE_CHANGESET_DATA ? SQLITE_CHANGESET_REPLACE : SQLITE_CHANGESET_ABORT;
  };
  check_session(
      sqlite3changeset_apply(handle_.get(), changes.size(), changes.data(), nullptr, on_conflict, nullptr));
}

Recording::Recording(Database& database, const std::vector<std::string>& tables)
    : handle_(nullptr, sqlite3session_delete) {
  sqlite3_session* session = nullptr;
  check_session(sqlite3session_create(database.handle_.get(), "main", &session));
  handle_.reset(session);
  for (const std::string& table : tables) check_session(sqlite3session_attach(session, table.c_str()));
}

std::string Recording::changes() const {
  int size = 0;
  void* bytes = nullptr;
  check_session(sqlite3session_changeset(handle_.get(), &size, &bytes));
  const std::unique_ptr<void, void (*)(void*)> owned(bytes, sqlite3_free);
  return {static_cast<const char*>(bytes), static_cast<const char*>(bytes) + size};
}

Transaction::Transaction(Database& database) : database_(database) { database_.run("BEGIN IMMEDIATE"); }

Transaction::~Transaction() {
  sqlite3* handle = database_.handle_.get();
  if (!sqlite3_get_autocommit(handle)) sqlite3_exec(handle, "ROLLBACK", nullptr, nullptr, nullptr);
}

void Transaction::commit() { database_.run("COMMIT"); }

}  // namespace troupe
