// Text as editors, shells and spreadsheets save it.
#pragma once

#include <fmt/format.h>

#include <iosfwd>
#include <string>
#include <string_view>

#include "narrowcast/error.h"

namespace narrowcast::workloads {

using Text = std::string_view;
inline constexpr size_t kNowhere = Text::npos;

// A fault in a file. It knows its line only if that is not the one being read.
class Broken : public InvalidArgument {
 public:
  template <class... Args>
  explicit Broken(fmt::format_string<Args...> message, Args&&... args)
      : InvalidArgument(fmt::format(message, std::forward<Args>(args)...)) {}
  int64_t line = 0;
};

// Takes UTF-8 or UTF-16 with any line ends, and holds one line at a time.
class Lines {
 public:
  explicit Lines(std::istream& input);

  // False at the end.
  bool advance();
  // Without its end, byte-order marks and colour codes.
  std::string_view text() const { return line_; }
  int64_t number() const { return number_; }

 private:
  bool refill();
  void clean();

  std::istream& input_;
  enum class Encoding : uint8_t { unknown, bytes, utf16_little, utf16_big } encoding_{};
  std::string chunk_;
  size_t position_ = 0;
  std::string line_;
  int64_t number_ = 0;
  char last_end_ = '\n';
  bool counts_returns_ = false;
};

std::string_view trim(std::string_view text);
// Also without a pair of quotes.
std::string_view unquote(std::string_view text);
std::string lower(std::string_view text);

// These throw Broken, with `name` in the message.
inline constexpr int64_t kMostCount = int64_t{1} << 53;
int64_t read_count(std::string_view name, std::string_view text);
bool read_flag(std::string_view name, std::string_view text);
// N, T or C, or a flag.
bool read_transpose(std::string_view name, std::string_view text);

}  // namespace narrowcast::workloads
