// SQLite, with owners and exceptions.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "narrowcast/error.h"

struct sqlite3;
struct sqlite3_stmt;

namespace narrowcast::tuning {

class DatabaseError : public Error {
 public:
  enum class Kind : uint8_t { damaged, busy, other };
  DatabaseError(Kind kind, const std::string& message) : Error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

class Statement {
 public:
  // Whether there is another row.
  bool step();
  int64_t integer(int column) const;
  std::optional<double> real(int column) const;
  std::string text(int column) const;

 private:
  friend class Database;
  explicit Statement(sqlite3_stmt* handle);
  void bind(int position, int64_t value);
  void bind(int position, std::string_view value);
  void bind(int position, const std::optional<double>& value);

  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> handle_;
};

enum class Access : uint8_t {
  existing,
  create,
  frozen,  // only reads, and takes no lock
};

// Closing it rolls back a transaction that is still open.
class Database {
 public:
  Database(const std::string& path, Access access, int wait_milliseconds);

  // Several statements, without parameters.
  void execute(const std::string& script);

  template <class... Values>
  Statement query(std::string_view sql, const Values&... values) {
    Statement statement = compile(sql);
    [[maybe_unused]] int position = 0;
    (statement.bind(++position, values), ...);
    return statement;
  }

  // The first column of the first row.
  template <class... Values>
  std::optional<int64_t> integer(std::string_view sql, const Values&... values) {
    Statement statement = query(sql, values...);
    return statement.step() ? std::optional(statement.integer(0)) : std::nullopt;
  }

 private:
  Statement compile(std::string_view sql);

  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
};

}  // namespace narrowcast::tuning
