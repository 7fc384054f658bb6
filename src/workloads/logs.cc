// What hipBLASLt and rocBLAS log: bench commands and one-line profiles, among any other output.
#include <algorithm>
#include <charconv>

#include "formats/names.h"
#include "workloads/readers.h"

namespace narrowcast::workloads {
namespace {

using Names = std::initializer_list<Text>;

constexpr size_t kLongestCommand = 1 << 20;

// One call, by the names that either library gives its arguments.
class Call {
 public:
  Call(const Fields& fields, bool is_rocblas) : fields_(fields), is_rocblas_(is_rocblas) {}

  std::optional<Text> find(Names names) const {
    for (const auto& [key, value] : fields_) {
      for (const Text name : names) {
        if (key == name) return value;
      }
    }
    return std::nullopt;
  }

  // A command may leave sizes out, but a library that logs one never does.
  void add_to(Workload& workload, bool has_all_sizes) const {
    Text routine =
        find({"rocblas_function", "function", "f"}).value_or(is_rocblas_ ? "" : "matmul");
    if (routine.empty()) throw Broken("the call names no function");
    const int64_t calls = count({"call_count"}, 1);
    if (routine.starts_with("rocblas_")) routine.remove_prefix(8);
    // As in "sgemm_batched".
    const bool has_type = routine.substr(std::min<size_t>(1, routine.size())).starts_with("gemm");
    const Text family = routine.substr(has_type ? 1 : 0);
    if (family != "matmul" && family != "gemm" && !family.starts_with("gemm_")) {
      int64_t& total = workload.other_routines[std::string(routine)];
      total = std::min(total + calls, kMostCount);
      return;
    }

    Problem p;
    read_sizes(p, has_all_sizes);
    if (p.op == "gemm" && (!is_rocblas_ || family.find("batched") != kNowhere)) {
      p.batch = count({"batch_count"}, 1);
    }
    const Text type = has_type ? routine.substr(0, 1)
                               : find({"r", "precision"}).value_or(is_rocblas_ ? "f32_r" : "f16_r");
    p.a = operand(type, {"transA", "transposeA"}, "lda", "stride_a", "a_type", "scaleA");
    p.b = operand(type, {"transB", "transposeB"}, "ldb", "stride_b", "b_type", "scaleB");
    p.d_type = type_named(find({"d_type"}).value_or(find({"c_type"}).value_or(type)));
    p.ldc = count({"ldc"}, 0);
    p.ldd = count({"ldd"}, p.ldc);
    const bool in_place = is_rocblas_ ? !flag("outofplace") : flag("c_equal_d");
    if (has_beta()) p.c = in_place ? Addend::in_place : Addend::apart;
    p.bias = flag("bias_vector");
    // A group's leading dimensions say nothing of the tensor that holds all groups.
    if (p.op != "gemm") p.a.ld = p.b.ld = p.ldc = p.ldd = 0;
    add(completed(from_column_major(std::move(p))), calls, workload);
  }

 private:
  int64_t count(Names names, int64_t fallback) const {
    const auto text = find(names);
    return text ? read_count(*names.begin(), *text) : fallback;
  }

  bool flag(Text name) const {
    const auto text = find({name});
    return text && (text->empty() || read_flag(name, *text));
  }

  bool has_beta() const {
    const Text text = find({"beta"}).value_or("0");
    double beta = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), beta);
    if (error == std::errc::invalid_argument || end != text.end()) {
      throw Broken("beta is {}; it must be a number", formats::quote(text));
    }
    return beta != 0;
  }

  struct Sizes {
    int64_t first = 128;  // the default of both clients
    int64_t sum = 0;
    int64_t count = 0;
    bool varies = false;
  };

  Sizes sizes(Names names, bool is_required) const {
    Sizes sizes;
    for (const auto& [key, value] : fields_) {
      if (std::ranges::find(names, key) == names.end()) continue;
      const int64_t size = read_count(*names.begin(), value);
      if (sizes.count++ == 0) sizes.first = size;
      sizes.varies = sizes.varies || size != sizes.first;
      sizes.sum = std::min(sizes.sum + size, kMostCount);
    }
    if (sizes.count == 0 && is_required) throw Broken("the size {} is missing", *names.begin());
    return sizes;
  }

  void read_sizes(Problem& p, bool is_required) const {
    const Sizes m = sizes({"m", "M", "sizem"}, is_required);
    const Sizes n = sizes({"n", "N", "sizen"}, is_required);
    const Sizes k = sizes({"k", "K", "sizek"}, is_required);
    p.m = m.first;
    p.n = n.first;
    p.k = k.first;
    const int64_t groups = std::max({m.count, n.count, k.count});
    if (groups <= 1) return;
    if (!flag("grouped_gemm"))
      throw Broken("a size is given twice, and there is no --grouped_gemm");
    // Column-major n is the rows that we group.
    const Sizes& grouped = k.varies ? k : n;
    p.op.insert(0, "grouped_").append(k.varies ? "_k" : "_m");
    p.batch = groups;
    (k.varies ? p.k : p.n) = grouped.sum;
    if (m.varies || (n.varies && k.varies) || grouped.count != groups) {
      p.unsupported = "its groups must differ in their row-major M alone, or in K alone";
    }
  }

  Scaling scaling(Text name) const {
    const Text mode = find({name}).value_or("0");
    if (mode == "0" || mode == "false") return Scaling::none;
    if (mode == "1" || mode == "true" || mode.empty()) return Scaling::tensor;
    if (mode == "2") return Scaling::vector;
    return mode == "3" || mode == "1001" ? Scaling::block_32 : Scaling::unknown;
  }

  Operand operand(Text fallback, Names transpose, Text ld, Text stride, Text type,
                  Text scale) const {
    const Text compute = find({"compute_type"}).value_or("");
    Operand result = {
        .type = type_named(find({type}).value_or(fallback), scaling(scale)),
        .transposed = read_transpose(*transpose.begin(), find(transpose).value_or("N")),
        .shared = find({stride}) == "0",
        .ld = count({ld}, 0)};
    if (result.type == "fp32" && compute.ends_with("xf32_r")) result.format.append("tf32");
    return result;
  }

  const Fields& fields_;
  bool is_rocblas_;
};

bool is_option(Text word) {
  return word.size() > 1 && word[0] == '-' && (word[1] < '0' || word[1] > '9') && word[1] != '.';
}

struct Command {
  Text arguments;
  bool is_rocblas;
};

// A mention of a client is a command only if an option follows.
std::optional<Command> find_command(Text line) {
  constexpr Text kSuffix = "-bench";
  for (size_t at = line.find(kSuffix); at != kNowhere; at = line.find(kSuffix, at + 1)) {
    const Text before = line.substr(0, at);
    if (!before.ends_with("hipblaslt") && !before.ends_with("rocblas")) continue;
    Text after = line.substr(at + kSuffix.size());
    if (after.starts_with(".exe")) after.remove_prefix(4);
    if (after.starts_with('"')) after.remove_prefix(1);
    const bool has_blank = after.starts_with(' ') || after.starts_with('\t');
    if (has_blank && (trim(after) == "\\" || (is_option(trim(after)) && trim(after)[1] != ' '))) {
      return Command{after, before.ends_with("rocblas")};
    }
  }
  return std::nullopt;
}

// Returns what follows the command on its line.
Text read_options(Text text, Fields& fields) {
  fields.clear();
  for (text = trim(text); !text.empty(); text = trim(text)) {
    const auto ends_word = [](char c) {
      return c == ' ' || c == '\t' || c == ';' || c == '|' || c == '>' || c == '&';
    };
    Text word = text.substr(0, std::ranges::find_if(text, ends_word) - text.begin());
    const bool redirects = word == "2" && text.substr(1).starts_with('>');
    if (word.empty() || word[0] == '#' || redirects || word.ends_with("-bench")) break;
    text.remove_prefix(word.size());
    if (is_option(word)) {
      word.remove_prefix(word[1] == '-' ? 2 : 1);
      const size_t equals = std::min(word.find('='), word.size());
      fields.emplace_back(word.substr(0, equals),
                          unquote(word.substr(std::min(equals + 1, word.size()))));
    } else if (!fields.empty() && fields.back().second.empty()) {
      fields.back().second = unquote(word);
    }
  }
  return text.starts_with('#') ? "" : text;
}

void read_commands(Text line, Fields& fields, Workload& workload) {
  while (const auto command = find_command(line)) {
    line = read_options(command->arguments, fields);
    const Call call(fields, command->is_rocblas);
    if (call.find({"help", "h", "version"})) continue;
    if (call.find({"yaml", "data"}))
      throw Broken("the command takes its problems from a file; name that file instead");
    call.add_to(workload, call.find({"api_method"}).has_value());
  }
}

// Flow maps of scalars, which is all that the libraries write. A YAML library takes a hundred
// times as long, and refuses the other output.
void read_maps(Text line, Fields& fields, Workload& workload) {
  fields.clear();
  size_t begin = line.find('{') + 1;
  size_t colon = kNowhere;
  for (size_t i = begin; i < line.size(); ++i) {
    const char letter = line[i];
    if (letter == '"' || letter == '\'') {
      i = line.find(letter, i + 1);
      if (i == kNowhere) break;
    } else if (letter == ':' && colon == kNowhere) {
      colon = i;
    } else if (letter == ',' || letter == '}') {
      if (colon != kNowhere) {
        fields.emplace_back(unquote(line.substr(begin, colon - begin)),
                            unquote(line.substr(colon + 1, i - colon - 1)));
      }
      colon = kNowhere;
      if (letter == '}') {
        add_profiled_call(fields, workload);
        fields.clear();
        // JSON puts many on one line.
        const Text rest = trim(line.substr(i + 1));
        if (!rest.starts_with(',') || !trim(rest.substr(1)).starts_with('{')) return;
        i = line.find('{', i);
      }
      begin = i + 1;
    }
  }
  throw Broken("the call is cut short: it has no closing brace");
}

bool starts_profiled_call(Text line) {
  return line.find('{') != kNowhere && (names_profiled_function(line) ||
                                        (line.starts_with("- {") && line.find("M:") != kNowhere));
}

}  // namespace

bool names_profiled_function(Text line) {
  constexpr Text kKey = "function";
  for (size_t at = line.find(kKey); at != kNowhere; at = line.find(kKey, at + 1)) {
    const size_t colon = line.find_first_not_of("\"' ", at + kKey.size());
    if (colon == kNowhere || line[colon] != ':') continue;
    const Text value =
        line.substr(std::min(line.find_first_not_of("\"' \t", colon + 1), line.size()));
    const bool is_key = at == 0 || Text(" \t{,\"'").find(line[at - 1]) != kNowhere;
    if ((is_key && value.starts_with("matmul")) || line.substr(0, at).ends_with("rocblas_"))
      return true;
  }
  return false;
}

void add_profiled_call(const Fields& fields, Workload& workload) {
  const auto is_rocblas = [](const auto& field) {
    return field.first == "rocblas_function" ||
           (field.first == "function" && field.second != "matmul");
  };
  Call(fields, std::ranges::any_of(fields, is_rocblas)).add_to(workload, true);
}

bool is_logged_call(Text line) {
  if (line.starts_with('#')) return false;
  return find_command(line) || (starts_profiled_call(line) && line.find('}') != kNowhere);
}

void read_log(Lines& lines, Workload& workload) {
  Fields fields;
  std::string joined;
  do {
    Text line = trim(lines.text());
    if (line.starts_with('#')) continue;
    if (!find_command(line)) {
      if (starts_profiled_call(line)) read_maps(line, fields, workload);
      continue;
    }
    if (line.ends_with('\\')) {
      for (joined = line; joined.ends_with('\\') && lines.advance(); joined += trim(lines.text())) {
        joined.back() = ' ';
        if (joined.size() > kLongestCommand) throw Broken("the command is longer than 1 MiB");
      }
      line = joined;
    }
    read_commands(line, fields, workload);
  } while (lines.advance());
}

}  // namespace narrowcast::workloads
