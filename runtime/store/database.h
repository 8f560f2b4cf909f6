#pragma once

// SQLite, with its errors as Errors and its handles owned.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

struct sqlite3;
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

 private:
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

}  // namespace troupe
