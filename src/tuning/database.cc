#include "tuning/database.h"

#include <fmt/format.h>
#include <sqlite3.h>

namespace narrowcast::tuning {
namespace {

void check(int status, sqlite3* database) {
  using enum DatabaseError::Kind;
  if (status == SQLITE_OK || status == SQLITE_ROW || status == SQLITE_DONE) return;
  const std::string message = sqlite3_errmsg(database);
  // The statements are fixed, so a name that is not found was lost from the file.
  const bool is_damaged = status == SQLITE_CORRUPT || status == SQLITE_NOTADB ||
                          message.starts_with("no such table") ||
                          message.starts_with("no such column");
  if (is_damaged) throw DatabaseError(damaged, message);
  throw DatabaseError(status == SQLITE_BUSY ? busy : other, message);
}

void check(int status, sqlite3_stmt* statement) { check(status, sqlite3_db_handle(statement)); }

std::string frozen_uri(const std::string& absolute_path) {
  std::string uri = "file://";
  for (const char c : absolute_path) {
    uri += c == '%' || c == '?' || c == '#' ? fmt::format("%{:02X}", int{c}) : std::string(1, c);
  }
  return uri + "?immutable=1";
}

}  // namespace

Statement::Statement(sqlite3_stmt* handle) : handle_(handle, sqlite3_finalize) {}

bool Statement::step() {
  const int status = sqlite3_step(handle_.get());
  check(status, handle_.get());
  return status == SQLITE_ROW;
}

int64_t Statement::integer(int column) const { return sqlite3_column_int64(handle_.get(), column); }

std::optional<double> Statement::real(int column) const {
  if (sqlite3_column_type(handle_.get(), column) == SQLITE_NULL) return std::nullopt;
  return sqlite3_column_double(handle_.get(), column);
}

std::string Statement::text(int column) const {
  const auto* text = reinterpret_cast<const char*>(sqlite3_column_text(handle_.get(), column));
  return text != nullptr ? text : "";
}

void Statement::bind(int position, int64_t value) {
  check(sqlite3_bind_int64(handle_.get(), position, value), handle_.get());
}

void Statement::bind(int position, std::string_view value) {
  check(sqlite3_bind_text(handle_.get(), position, value.empty() ? "" : value.data(),
                          static_cast<int>(value.size()), SQLITE_TRANSIENT),
        handle_.get());
}

void Statement::bind(int position, const std::optional<double>& value) {
  if (value) check(sqlite3_bind_double(handle_.get(), position, *value), handle_.get());
}

Database::Database(const std::string& path, Access access, int wait_milliseconds)
    : handle_(nullptr, sqlite3_close) {
  // A reader asks to write too, so that it can undo the half-done work of a killed writer. SQLite
  // falls back to reading where the file allows no more.
  sqlite3* handle = nullptr;
  const bool is_frozen = access == Access::frozen;
  const int flags =
      is_frozen ? SQLITE_OPEN_READONLY | SQLITE_OPEN_URI
                : SQLITE_OPEN_READWRITE | (access == Access::create ? SQLITE_OPEN_CREATE : 0);
  const std::string name = is_frozen ? frozen_uri(path) : path;
  const int status = sqlite3_open_v2(name.c_str(), &handle, flags, nullptr);
  handle_.reset(handle);
  check(status, handle);
  check(sqlite3_busy_timeout(handle, wait_milliseconds), handle);
}

void Database::execute(const std::string& script) {
  check(sqlite3_exec(handle_.get(), script.c_str(), nullptr, nullptr, nullptr), handle_.get());
}

Statement Database::compile(std::string_view sql) {
  sqlite3_stmt* statement = nullptr;
  check(sqlite3_prepare_v2(handle_.get(), sql.data(), static_cast<int>(sql.size()), &statement,
                           nullptr),
        handle_.get());
  return Statement(statement);
}

}  // namespace narrowcast::tuning
