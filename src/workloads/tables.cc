// CSV files: TunableOp's, and tables of M, N and K such as AITER's.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <span>
#include <utility>

#include "formats/names.h"
#include "narrowcast/format.h"
#include "workloads/readers.h"

namespace narrowcast::workloads {
namespace {

using Cells = std::vector<Text>;

constexpr Text kSeparators = ",;\t| ";
constexpr size_t kLongestRow = 1 << 16;

// Trimmed, unquoted, and without the empty ones at the end. A run of blanks separates once.
Cells cells_of(Text row, char separator) {
  Cells cells;
  bool in_quotes = false;
  for (size_t begin = 0, i = 0; i <= row.size(); ++i) {
    if (i < row.size() && row[i] == '"' &&
        (in_quotes || row[i - std::min<size_t>(i, 1)] == '"' ||
         trim(row.substr(begin, i - begin)).empty())) {
      in_quotes = !in_quotes;
    }
    if (i < row.size() && (row[i] != separator || in_quotes)) continue;
    if (separator != ' ' || i > begin) cells.push_back(unquote(row.substr(begin, i - begin)));
    begin = i + 1;
  }
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

// A spreadsheet's errors start with the same sign: #N/A, #REF!, and #### for a narrow column.
bool is_comment(Text line) {
  const Text first = line.substr(0, line.find_first_of(",;\t|"));
  const bool is_error = first.find(' ') == kNowhere && first.size() < line.size() &&
                        (first == "#N/A" || first.find_first_of("!?#", 1) != kNowhere);
  return line.starts_with('#') && !is_error;
}

// Empty, or the sums that a spreadsheet adds.
bool holds_no_problem(const Cells& cells) {
  const auto first = std::ranges::find_if_not(cells, &Text::empty);
  return first == cells.end() || lower(*first) == "total" || lower(*first) == "sum";
}

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

// Spreadsheets and data frames write 4096 as 4096.0, 4,096 or 4.096E+03.
int64_t read_cell_count(Text name, Text cell, char separator) {
  if (std::ranges::all_of(cell, is_digit)) return read_count(name, cell);
  std::string digits(cell.substr(cell.starts_with('+') ? 1 : 0));
  const size_t first = digits.find_first_of(",. '_");
  bool is_grouped =
      first >= 1 && first <= 3 && digits[0] != '0' && (digits.size() - first) % 4 == 0;
  for (size_t i = 0; is_grouped && i < digits.size(); ++i) {
    is_grouped =
        i >= first && (i - first) % 4 == 0 ? digits[i] == digits[first] : is_digit(digits[i]);
  }
  if (is_grouped) {
    const char mark = digits[first];
    const bool may_be_decimal =
        digits.size() - first == 4 && (mark == '.' || (mark == ',' && separator != ','));
    // Semicolons come with points that group thousands.
    if (may_be_decimal && (digits.ends_with("000") || (mark == '.' && separator != ';'))) {
      throw Broken("{} is {}, which reads two ways; write it with digits alone", name,
                   formats::quote(cell));
    }
    std::erase(digits, mark);
    return read_count(name, digits);
  }
  std::ranges::replace(digits, ',', '.');
  double value = -1;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  const bool is_whole = end == digits.data() + digits.size() && value >= 0 && value <= kMostCount &&
                        value == std::floor(value);
  return is_whole ? static_cast<int64_t>(value) : read_count(name, cell);
}

// ---- Tables of sizes ----

enum Column : uint8_t {
  kM,
  kN,
  kK,
  kBatch,
  kCalls,
  kType,
  kCodes,
  kTypeA,
  kTypeB,
  kTypeD,
  kFormat,
  kTransA,
  kTransB,
  kBias,
  kScaled,
  kColumns
};

// Without case, blanks, hyphens and underscores.
constexpr std::array<Text, kColumns> kHeadings = {" m ",
                                                  " n ",
                                                  " k ",
                                                  " b batch batchcount batchsize ",
                                                  " calls count callcount ",
                                                  " dtype ",
                                                  " qdtypew ",
                                                  " atype ",
                                                  " btype ",
                                                  " outdtype ",
                                                  " format ",
                                                  " transa ",
                                                  " transb ",
                                                  " bias ",
                                                  " scaleab "};

std::optional<Column> column_named(Text heading) {
  // "d_type" is the output's, as in `tune --list`; "dtype" is the inputs'.
  std::string word = lower(heading);
  if (word == "d_type") return kTypeD;
  std::erase_if(word, [](char c) { return c == ' ' || c == '_' || c == '-'; });
  word = fmt::format(" {} ", word);
  const auto* const found =
      std::ranges::find_if(kHeadings, [&](Text names) { return names.find(word) != kNowhere; });
  if (found == kHeadings.end()) return std::nullopt;
  return static_cast<Column>(found - kHeadings.begin());
}

struct Header {
  char separator;
  size_t width;
  std::array<size_t, kColumns> positions;
  std::optional<std::string> repeated;
};

std::optional<Header> header_of(Text line) {
  // NumPy writes the header as a comment. Before a tab, the sign heads a column of row numbers.
  if (line.starts_with('#') && !line.starts_with("#\t")) line = trim(line.substr(1));
  if (line.size() > kLongestRow || line.find_first_of("mM") == kNowhere ||
      line.find_first_of("kK") == kNowhere)
    return {};
  for (const char separator : kSeparators) {
    const Cells cells = cells_of(line, separator);
    if (std::ranges::count(cells, size_t{1}, &Text::size) < 3) continue;
    Header header = {separator, cells.size(), {}, {}};
    header.positions.fill(kNowhere);
    size_t known = 0;
    for (size_t i = 0; i < cells.size(); ++i) {
      const auto column = column_named(cells[i]);
      if (!column) continue;
      ++known;
      if (std::exchange(header.positions.at(*column), i) != kNowhere) header.repeated = cells[i];
    }
    if (std::ranges::count(std::span(header.positions).first(3), kNowhere) > 0) continue;
    // A sentence may hold those three letters too.
    const auto is_phrase = [](Text cell) {
      return cell.find_first_of("=:()") != kNowhere && cell.find(' ') != kNowhere;
    };
    if (separator == ' ' ? known == cells.size()
                         : std::ranges::none_of(cells, is_phrase) || known > 3)
      return header;
  }
  return {};
}

// AITER's files tell their types by their names, where no column does.
struct Defaults {
  explicit Defaults(Text file_name) {
    const std::string name = lower(file_name);
    const auto has = [&](Text part) { return name.find(part) != kNowhere; };
    if (has("a4w4")) {
      type = "mxfp4";
    } else if (has("blockscale")) {
      type = "e4m3fn";
      a_scaling = Scaling::block_128;
      b_scaling = Scaling::tile_128;
    } else if (has("a8w8")) {
      type = "int8";
    } else if (has("bf16")) {
      type = "bf16";
    }
  }

  Text type = "fp32";
  std::optional<Scaling> a_scaling;
  std::optional<Scaling> b_scaling;
};

void add_row(const Cells& cells, const Header& header, const Defaults& defaults,
             Workload& workload) {
  if (cells.size() > header.width) {
    throw Broken("the row has {} fields, and the header {}", cells.size(), header.width);
  }
  const auto cell = [&](Column column, Text fallback = "") {
    const size_t position = header.positions.at(column);
    return position < cells.size() && !cells[position].empty() ? cells[position] : fallback;
  };
  const auto count = [&](Text name, Column column, Text fallback = "") {
    return read_cell_count(name, cell(column, fallback), header.separator);
  };
  Problem p = {.m = count("M", kM),
               .n = count("N", kN),
               .k = count("K", kK),
               .batch = count("the batch", kBatch, "1")};

  // AITER's codes have a scale for each token and each channel.
  const bool is_aiter = !cell(kCodes).empty() || (cell(kType).empty() && cell(kTypeA).empty());
  const Scaling scaling = read_flag("scaleAB", cell(kScaled, "false")) ? Scaling::tensor
                          : is_aiter                                   ? Scaling::vector
                                                                       : Scaling::none;
  const Text type = cell(kCodes, cell(kType, defaults.type));
  p.a.type = type_named(cell(kTypeA, type), defaults.a_scaling.value_or(scaling));
  p.b.type = type_named(cell(kTypeB, type), defaults.b_scaling.value_or(scaling));
  const Text plain =
      p.a.type == "fp64" || p.a.type == "tf32" || is_wide(p.a.type) ? Text(p.a.type) : "bf16";
  p.d_type = type_named(cell(kTypeD, plain));
  try {
    if (!cell(kFormat).empty()) p.a.format = p.b.format = Format(cell(kFormat)).name();
  } catch (const InvalidArgument& error) {
    throw Broken("{}", error.what());
  }
  p.a.transposed = read_transpose("trans_a", cell(kTransA, "N"));
  p.b.transposed = read_transpose("trans_b", cell(kTransB, "T"));
  p.bias = read_flag("bias", cell(kBias, "false"));
  add(completed(std::move(p)), count("calls", kCalls, "1"), workload);
}

// ---- TunableOp ----

// The cells from the first that is not empty.
Cells tunable_cells(Text line) {
  const size_t separator = line.find_first_of(",;\t|");
  Cells cells = cells_of(line, separator != kNowhere ? line[separator] : ',');
  cells.erase(cells.begin(), std::ranges::find_if_not(cells, &Text::empty));
  return cells;
}

// Removes a type from the front of "Float8_e4m3fn_BFloat16_TN".
Text take_type(Text& names) {
  const bool has_two_words = names.starts_with("float8_") || names.starts_with("float4_");
  size_t end = names.find('_', has_two_words ? 7 : 0);
  if (end != kNowhere && names.substr(end).starts_with("_x2_")) end += 3;
  if (end == kNowhere) throw Broken("the operation lacks a type or its transposes");
  const Text type = names.substr(0, end);
  names.remove_prefix(end + 1);
  return type;
}

void add_tunable_op(const Cells& cells, Workload& workload) {
  constexpr Text kMarker = "tunableop_";
  const std::string operation = lower(cells[0]);
  const size_t marker = operation.find(kMarker);
  if (marker == kNowhere || cells.size() < 2 || operation[0] < 'a' || operation[0] > 'z') {
    throw Broken(
        "the row starts with {}; it must hold an operation such as GemmTunableOp_Half_TN, and its "
        "sizes",
        formats::quote(cells[0]));
  }
  const Text family = Text(operation).substr(0, marker);
  const bool is_scaled = family == "scaledgemm";
  const bool is_batched = family == "gemmstridedbatched";
  if (family != "gemm" && family != "gemmandbias" && !is_scaled && !is_batched) {
    ++workload.other_routines[std::string(cells[0].substr(0, marker))];
    return;
  }

  const std::string parameters = lower(cells[1]);
  const Cells words = cells_of(parameters, '_');
  const auto after = [&](Text key, size_t distance = 1) {
    const size_t at = std::ranges::find(words, key) - words.begin();
    return at == words.size()             ? std::optional<Text>()
           : at + distance < words.size() ? words[at + distance]
                                          : "";
  };
  if (words.size() < 4 || words[0].size() != 2) {
    throw Broken("the sizes are {}; they must start like tn_64_32_16", formats::quote(cells[1]));
  }
  Problem p = {.m = read_count("m", words[1]),
               .n = read_count("n", words[2]),
               .k = read_count("k", words[3])};
  if (is_batched) p.batch = read_count("the batch", after("b").value_or(""));
  p.a.transposed = read_transpose("the first transpose", words[0].substr(0, 1));
  p.b.transposed = read_transpose("the second transpose", words[0].substr(1));
  p.a.ld = read_count("lda", after("ld", 1).value_or("0"));
  p.b.ld = read_count("ldb", after("ld", 2).value_or("0"));
  p.ldd = read_count("ldc", after("ld", 3).value_or("0"));
  p.bias = family == "gemmandbias" || after("bias").value_or("none") != "none";
  p = from_column_major(std::move(p));

  // As PyTorch reads it back, the first type is the row-major left operand's.
  Text types = Text(operation).substr(marker + kMarker.size());
  const Scaling scaling = !is_scaled           ? Scaling::none
                          : after("rw") == "1" ? Scaling::vector
                                               : Scaling::tensor;
  p.a.type = type_named(take_type(types), scaling);
  p.b.type = is_scaled ? type_named(take_type(types), scaling) : p.a.type;
  p.d_type = is_scaled ? type_named(take_type(types)) : p.a.type;
  if (types != words[0]) {
    throw Broken("the operation ends in {}, and its sizes start with {}; they must match",
                 formats::quote(types), formats::quote(words[0]));
  }
  add(completed(std::move(p)), 1, workload);
}

}  // namespace

bool is_table_header(Text line) { return header_of(line).has_value(); }

void read_table(Lines& lines, Text file_name, Workload& workload) {
  const Defaults defaults(file_name);
  std::optional<Header> header;
  bool has_rows = false;
  do {
    // Leading tabs may stand for empty cells.
    const Text line = trim(lines.text());
    const Text row = line.starts_with('#') ? line : lines.text();
    // Files that were joined have a header each. Comments below the first are only comments.
    if (auto another = header && line.starts_with('#') ? std::nullopt
                                                       : header_of(header_of(row) ? row : line)) {
      if (another->repeated)
        throw Broken("two columns mean {}", formats::quote(*another->repeated));
      header = std::move(another);
      continue;
    }
    const bool is_rule = line.find_first_not_of("-|:+= ") == kNowhere;
    if (is_comment(line) || is_rule) continue;
    const Cells cells = cells_of(row, header->separator);
    if (holds_no_problem(cells)) continue;
    try {
      add_row(cells, *header, defaults, workload);
    } catch (const Broken&) {
      // The header was a program's own output, at the start of its log.
      if (!has_rows && is_logged_call(line)) return read_log(lines, workload);
      throw;
    }
    has_rows = true;
  } while (lines.advance());
}

bool is_tunable_op_row(Text line) {
  if (line.size() > kLongestRow || line.find_first_of(",;\t|") == kNowhere || line.starts_with('#'))
    return false;
  const std::string text = lower(line);
  if (text.find("tunableop_") == kNowhere && text.find("validator") == kNowhere) return false;
  const Cells cells = tunable_cells(text);
  if (cells.size() < 2 || cells[0].find(' ') != kNowhere) return false;
  return cells[0] == "validator" ||
         (cells[0].find("tunableop_") != kNowhere && cells[0].find("gemm") != kNowhere);
}

void read_tunable_op(Lines& lines, Workload& workload) {
  bool has_begun = false;
  do {
    const Text line = trim(lines.text());
    if (is_comment(line)) continue;
    const Cells cells = tunable_cells(line);
    if (holds_no_problem(cells) || lower(cells[0]) == "validator") continue;
    // A title may stand below the validators too.
    has_begun = has_begun || line.find('_') != kNowhere || lower(cells[0]).starts_with("gemm");
    if (has_begun) add_tunable_op(cells, workload);
  } while (lines.advance());
}

}  // namespace narrowcast::workloads
