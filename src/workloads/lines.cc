#include "workloads/lines.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <istream>

#include "formats/names.h"

namespace narrowcast::workloads {
namespace {

constexpr size_t kChunkBytes = 1 << 16;
constexpr size_t kLongestLine = 16 << 20;
constexpr std::string_view kMark = "\xEF\xBB\xBF";

// Only ASCII has a meaning in these files, so surrogates need no joining.
std::string from_utf16(std::string_view bytes, bool is_little) {
  std::string text;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const unsigned unit = static_cast<uint8_t>(bytes[i + (is_little ? 0 : 1)]) |
                          static_cast<uint8_t>(bytes[i + (is_little ? 1 : 0)]) << 8;
    if (unit >= 0x800) text += static_cast<char>(0xE0 | unit >> 12);
    if (unit >= 0x80) text += static_cast<char>((unit >= 0x800 ? 0x80 : 0xC0) | (unit >> 6 & 0x3F));
    text += static_cast<char>(unit >= 0x80 ? 0x80 | (unit & 0x3F) : unit);
  }
  return text;
}

void refuse_archives(std::string_view start) {
  if (start.starts_with("PK\3\4")) throw Broken("it is a workbook or a zip file; save it as CSV");
  for (const std::string_view magic : {"\x1F\x8B", "\x28\xB5\x2F\xFD", "\xFD\x37zXZ"}) {
    if (start.starts_with(magic))
      throw Broken("it is compressed; unpack it, or pipe it to /dev/stdin");
  }
  if (start.starts_with("SQLite format 3")) throw Broken("a store cannot be read from a pipe");
}

bool is_blank(char letter) { return letter == ' ' || letter == '\t' || letter == '\x1A'; }

}  // namespace

Lines::Lines(std::istream& input) : input_(input) {}

bool Lines::refill() {
  chunk_.resize(kChunkBytes);
  input_.read(chunk_.data(), kChunkBytes);
  if (input_.bad()) throw Broken("it cannot be read: {}", std::strerror(errno));
  chunk_.resize(input_.gcount());
  position_ = 0;
  if (encoding_ == Encoding::unknown) {
    refuse_archives(chunk_);
    const auto is_zero = [&](size_t i) {
      return i + 2 < chunk_.size() && chunk_[i] == 0 && chunk_[i + 2] == 0;
    };
    encoding_ =
        chunk_.starts_with("\xFF\xFE") || (is_zero(1) && !is_zero(0))   ? Encoding::utf16_little
        : chunk_.starts_with("\xFE\xFF") || (is_zero(0) && !is_zero(1)) ? Encoding::utf16_big
                                                                        : Encoding::bytes;
    // Among line feeds, a lone return is a progress bar's, and editors count no line for it.
    counts_returns_ = chunk_.find('\n') == std::string::npos;
  }
  if (encoding_ != Encoding::bytes)
    chunk_ = from_utf16(chunk_, encoding_ == Encoding::utf16_little);
  return !chunk_.empty();
}

bool Lines::advance() {
  line_.clear();
  const auto has_more = [&] { return position_ < chunk_.size() || refill(); };
  if (has_more() && last_end_ == '\r' && chunk_[position_] == '\n') last_end_ = chunk_[position_++];
  if (!has_more()) return false;
  if (last_end_ == '\n' || counts_returns_) ++number_;
  while (has_more()) {
    const std::string_view rest = std::string_view(chunk_).substr(position_);
    const auto is_end = [](char letter) { return letter == '\n' || letter == '\r'; };
    const size_t length = std::ranges::find_if(rest, is_end) - rest.begin();
    line_.append(rest.substr(0, length));
    position_ += length;
    if (line_.size() > kLongestLine) throw Broken("the line is longer than 16 MiB");
    if (length == rest.size()) continue;
    last_end_ = chunk_[position_++];
    break;
  }
  clean();
  return true;
}

void Lines::clean() {
  // Files that were joined have a mark each.
  if (line_.starts_with(kMark)) line_.erase(0, kMark.size());
  if (line_.starts_with("```")) line_.clear();  // pasted from a chat or an issue
  if (line_.find('\x1B') == std::string::npos && line_.find('\xA0') == std::string::npos) return;
  std::string kept;
  for (size_t i = 0; i < line_.size(); ++i) {
    if (line_.compare(i, 2, "\x1B[") == 0) {
      i = std::min(line_.find_first_not_of("0123456789;", i + 2), line_.size());
    } else if (line_.compare(i, 2, "\xC2\xA0") == 0) {
      kept += ' ';
      ++i;
    } else {
      kept += line_[i];
    }
  }
  line_ = kept;
}

std::string_view trim(std::string_view text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

std::string_view unquote(std::string_view text) {
  text = trim(text);
  const bool is_quoted = text.size() > 1 && text.front() == text.back() &&
                         (text.front() == '"' || text.front() == '\'');
  return is_quoted ? trim(text.substr(1, text.size() - 2)) : text;
}

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

int64_t read_count(std::string_view name, std::string_view text) {
  int64_t count = -1;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc() || end != text.end() || count < 0 || count > kMostCount) {
    throw Broken("{} is {}; it must be a whole number from 0 to 2^53", name,
                 text.empty() ? "missing" : formats::quote(text));
  }
  return count;
}

bool read_flag(std::string_view name, std::string_view text) {
  const std::string word = lower(text);
  for (const std::string_view yes : {"1", "true", "yes", "on", "y"}) {
    if (word == yes) return true;
  }
  for (const std::string_view no : {"0", "false", "no", "off", "n"}) {
    if (word == no) return false;
  }
  throw Broken("{} is {}; it must be true or false", name, formats::quote(text));
}

bool read_transpose(std::string_view name, std::string_view text) {
  if (text == "N" || text == "n") return false;
  if (text == "T" || text == "t" || text == "C" || text == "c") return true;
  try {
    return read_flag(name, text);
  } catch (const Broken&) {
    throw Broken("{} is {}; it must be N or T", name, formats::quote(text));
  }
}

}  // namespace narrowcast::workloads
