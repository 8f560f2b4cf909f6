#pragma once

// SQLite, with its errors as Errors and its handles owned.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct sqlite3;
struct sqlite3_session;
struct sqlite3_stmt;

namespace troupe {

class Statement {
 public:
  // Moves to the next row; false at the end.
  bool next();
  int64_t integer(int column) const;
  double real(int column) const;
  std::string text(int column) const;

 private:
  friend class Database;
  Statement(sqlite3* database, std::string_view sql);
  void bind(int index, int64_t value);
  void bind(int index, double value);
  void bind(int index, const std::string& value);

  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> handle_;
};

// One connection, for one thread at a time.
class Database {
 public:
  explicit Database(const std::filesystem::path& file);

  // Several statements, with no parameters.
  void run_script(const std::string& sql);

  template <class... Parameters>
  Statement query(std::string_view sql, const Parameters&... parameters) {
    Statement statement(handle_.get(), sql);
    [[maybe_unused]] int index = 0;
    (statement.bind(++index, parameters), ...);
    return statement;
  }
  template <class... Parameters>
  void run(std::string_view sql, const Parameters&... parameters) {
    query(sql, parameters...).next();
  }
  // The first column of the first row, or 0.
  template <class... Parameters>
  int64_t integer(std::string_view sql, const Parameters&... parameters) {
    Statement statement = query(sql, parameters...);
    return statement.next() ? statement.integer(0) : 0;
  }

  // The first column of every row.
  template <class... Parameters>
  std::vector<std::string> texts(std::string_view sql, const Parameters&... parameters) {
    std::vector<std::string> column;
    for (Statement rows = query(sql, parameters...); rows.next();) column.push_back(rows.text(0));
    return column;
  }

  bool has_table(const std::string& name) {
    return integer("SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?", name) != 0;
  }
  // Repeats what a Recording saw in a database that was equal to this one.
  void replay(std::string changes);

 private:
  friend class Recording;
  friend class Transaction;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
};

// Rolls back unless it is committed.
class Transaction {
 public:
  explicit Transaction(Database& database);
  ~Transaction();
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;

  void commit();

 private:
  Database& database_;
};

// Notes the rows that change in some tables, as a changeset of SQLite's session extension.
class Recording {
 public:
  Recording(Database& database, const std::vector<std::string>& tables);

  // Empty if there are none.
  std::string changes() const;

 private:
  std::unique_ptr<sqlite3_session, void (*)(sqlite3_session*)> handle_;
};

}  // namespace troupe
