// Whole YAML files: Tensile's and TensileLite's, and profiles that a YAML tool has rewritten.
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <deque>
#include <span>
#include <sstream>
#include <utility>

#include "formats/names.h"
#include "workloads/readers.h"

namespace narrowcast::workloads {
namespace {

constexpr int64_t kMostProblems = 1'000'000;
constexpr int64_t kMostAliasedNodes = 10'000'000;
constexpr size_t kMostDepth = 64;

struct Item {
  enum class Kind : uint8_t { null, scalar, list, map };
  Kind kind;
  int line;
  std::string text = {};
  std::vector<const Item*> children = {};  // of a map: keys and values in turn
  int64_t size = 1;                        // in nodes, with aliases expanded

  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) const {
    Broken fault(message, std::forward<Args>(args)...);
    fault.line = line;
    throw Broken(fault);
  }

  // Gives this node's line to the faults of `read`.
  template <class Read>
  auto blame(const Read& read) const {
    try {
      return read();
    } catch (const Broken& fault) {
      fail("{}", fault.what());
    }
  }

  const std::vector<const Item*>& items(Text name) const {
    if (kind != Kind::list && kind != Kind::null) fail("{} must be a list", name);
    return children;
  }
  int64_t count(Text name) const {
    return blame([&] { return read_count(name, text); });
  }

  // Null if the key is absent or empty. As in PyYAML, the last of equal keys counts, then `<<`.
  const Item* find(Text key) const {
    const Item* merged = nullptr;
    for (size_t i = kind == Kind::map ? children.size() : 0; i > 1; i -= 2) {
      const Item* value = children[i - 1];
      if (children[i - 2]->text == key) return value->kind != Kind::null ? value : nullptr;
      if (children[i - 2]->text == "<<") merged = value;
    }
    if (merged == nullptr) return nullptr;
    if (merged->kind == Kind::map) return merged->find(key);
    for (const Item* source : merged->children) {
      if (const Item* found = source->find(key)) return found;
    }
    return nullptr;
  }
  Text word(Text key, Text fallback) const {
    const Item* value = find(key);
    return value != nullptr ? value->text : fallback;
  }
  bool flag(Text key, bool fallback) const {
    const Item* value = find(key);
    return value != nullptr ? value->blame([&] { return read_flag(key, value->text); }) : fallback;
  }
};

// yaml-cpp's own nodes cannot tell what an alias expands to, and take ten times the memory.
class Tree : public YAML::EventHandler {
 public:
  explicit Tree(const std::string& text) {
    std::istringstream input(text);
    try {
      for (YAML::Parser parser(input); parser.HandleNextDocument(*this);) {
      }
    } catch (const YAML::Exception& error) {
      Item{Item::Kind::null, error.mark.line + 1}.fail("it is not valid YAML: {}", error.msg);
    }
  }

  std::vector<const Item*> documents;

 private:
  using Mark = const YAML::Mark&;
  using Tag = const std::string&;

  void OnDocumentStart(Mark mark) override {
    // On some stray marks the parser finds empty documents without end.
    if (std::exchange(document_start_, mark.pos) == mark.pos) {
      Item{Item::Kind::null, mark.line + 1}.fail("it is not valid YAML");
    }
    anchors_.clear();
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark mark, YAML::anchor_t anchor) override {
    open(Item::Kind::null, mark, anchor);
    close();
  }
  void OnScalar(Mark mark, Tag /*tag*/, YAML::anchor_t anchor, const std::string& text) override {
    open(Item::Kind::scalar, mark, anchor).text = trim(text);
    close();
  }
  void OnSequenceStart(Mark mark, Tag /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Item::Kind::list, mark, anchor);
  }
  void OnMapStart(Mark mark, Tag /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Item::Kind::map, mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }
  void OnAlias(Mark mark, YAML::anchor_t anchor) override {
    const Item here = {Item::Kind::null, mark.line + 1};
    const Item* target = anchors_[anchor];
    if (target == nullptr) here.fail("an alias stands inside what it names");
    aliased_ += target->size;
    if (aliased_ > kMostAliasedNodes)
      here.fail("its aliases expand to more than ten million values");
    attach(target);
  }

  Item& open(Item::Kind kind, Mark mark, YAML::anchor_t anchor) {
    Item& node = nodes_.emplace_back(Item{kind, mark.line + 1});
    if (open_.size() == kMostDepth) node.fail("it nests more than {} deep", kMostDepth);
    open_.emplace_back(&node, anchor);
    return node;
  }
  void close() {
    const auto [node, anchor] = open_.back();
    open_.pop_back();
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    attach(node);
  }
  void attach(const Item* node) {
    if (open_.empty()) return documents.push_back(node);
    open_.back().first->children.push_back(node);
    open_.back().first->size += node->size;
  }

  std::deque<Item> nodes_;
  std::vector<std::pair<Item*, YAML::anchor_t>> open_;
  std::map<YAML::anchor_t, const Item*> anchors_;
  int64_t aliased_ = 0;
  int document_start_ = -1;
};

// One index of an Exact or a Range entry.
struct Axis {
  std::vector<int64_t> values;
  size_t copies = 0;  // with no values: the index whose value it takes
};

Axis range_axis(const Item& node) {
  if (node.kind == Item::Kind::scalar) return {{}, static_cast<size_t>(node.count("an index"))};
  std::vector<int64_t> numbers;
  for (const Item* item : node.items("an axis")) numbers.push_back(item->count("a size"));
  if (numbers.empty() || numbers.size() > 4)
    node.fail("an axis has {} numbers; it must have 1 to 4", numbers.size());
  const int64_t last = numbers.back();
  if (numbers[0] > last) node.fail("an axis starts at {}, above its end of {}", numbers[0], last);
  int64_t step = numbers[numbers.size() > 2 ? 1 : 0];
  const int64_t growth = numbers.size() == 4 ? numbers[2] : 0;
  if (numbers[0] == last) return {{last}};
  if (step == 0 && growth == 0) node.fail("an axis has a step of 0, and would never end");
  Axis axis;
  // One value too many is enough for a refusal.
  for (int64_t size = numbers[0]; size <= last && std::ssize(axis.values) <= kMostProblems;
       size += step, step += growth) {
    axis.values.push_back(size);
  }
  return axis;
}

Problem problem_type(const Item& node, bool has_beta) {
  if (node.find("DataType") == nullptr) node.fail("the problem type has no DataType");
  const std::string mode = lower(node.word("UseScaleAB", ""));
  const Scaling scaling = mode == "vector"                     ? Scaling::vector
                          : mode == "scalar" || mode == "true" ? Scaling::tensor
                                                               : Scaling::none;
  // F8B8 and B8F8 name A's type, then B's; a final N makes both FNUZ.
  const std::string both = lower(node.word("DataType", ""));
  const bool is_pair = both.starts_with("f8b8") || both.starts_with("b8f8");
  const std::string a = is_pair ? both.substr(0, 2) + both.substr(4) : both;
  const std::string b = is_pair ? both.substr(2) : both;

  Problem p;
  p.a = {type_named(node.word("DataTypeA", a), scaling), "", node.flag("TransposeA", false)};
  p.b = {type_named(node.word("DataTypeB", b), scaling), "", node.flag("TransposeB", true)};
  if (type_named(node.word("F32XdlMathOp", "s")) == "tf32")
    p.a.format = p.b.format = type_named("x");
  p.d_type = type_named(node.word("DestDataType", a));
  if (has_beta && node.flag("UseBeta", true)) p.c = Addend::apart;
  const std::string bias = lower(node.word("UseBias", "0"));
  p.bias = bias != "0" && bias != "false";
  if (node.word("Sparse", "0") != "0") p.unsupported = "structured sparsity is not supported";
  return p;
}

// Counts all entries before it expands any, so that too many are refused at once.
class Tensile {
 public:
  void read(const Item& root, Workload& workload) {
    const Item* global = root.find("GlobalParameters");
    if (global != nullptr) read_devices(*global, workload);
    const bool has_beta = global == nullptr || global->word("DataInitTypeBeta", "2") != "0";
    const Item* benchmarks = root.find("BenchmarkProblems");
    if (benchmarks == nullptr) root.fail("BenchmarkProblems is missing or empty");
    for (const Item* benchmark : benchmarks->items("BenchmarkProblems")) {
      const auto& parts = benchmark->items("an entry of BenchmarkProblems");
      if (parts.size() < 2) benchmark->fail("a problem type must be followed by a group of sizes");
      const std::string operation = lower(parts[0]->word("OperationType", "GEMM"));
      if (operation == "tensorcontraction" || operation.starts_with("convolution")) {
        ++workload.other_routines[operation];
        continue;
      }
      if (operation != "gemm")
        parts[0]->fail("OperationType is {}; it must be GEMM", formats::quote(operation));
      types_.push_back(problem_type(*parts[0], has_beta));
      is_batched_ = parts[0]->flag("Batched", false);
      for (const Item* group : std::span(parts).subspan(1)) read_group(*group);
    }
  }

  void expand(Workload& workload) const {
    for (const Entry& entry : entries_) {
      std::vector<int64_t> sizes;
      for (int64_t number = 0; number < entry.problems; ++number) {
        sizes.clear();
        int64_t rest = number;
        for (const Axis& axis : entry.axes) {
          const int64_t length = std::ssize(axis.values);
          sizes.push_back(length > 0 ? axis.values[rest % length] : sizes[axis.copies]);
          rest /= std::max<int64_t>(length, 1);
        }
        if (!entry.is_batched) sizes.insert(sizes.begin() + 2, 1);
        sizes.resize(8);
        Problem p = types_[entry.type];
        std::tie(p.m, p.n, p.batch, p.k) = std::tie(sizes[0], sizes[1], sizes[2], sizes[3]);
        std::tie(p.ldd, p.ldc, p.a.ld, p.b.ld) = std::tie(sizes[4], sizes[5], sizes[6], sizes[7]);
        add(completed(from_column_major(std::move(p))), entry.calls, workload);
      }
    }
  }

 private:
  struct Entry {
    size_t type;
    bool is_batched;
    std::vector<Axis> axes = {};
    int64_t calls = 1;
    int64_t problems = 1;
  };

  static void read_devices(const Item& global, Workload& workload) {
    const Item* list = global.find("DeviceList");
    if (list == nullptr || (list->kind == Item::Kind::list && list->children.empty())) {
      list = global.find("Device");
      // Nearly every file spells out this default.
      if (list == nullptr || list->text == "0") return;
    }
    const auto items =
        list->kind == Item::Kind::scalar ? std::vector{list} : list->items("DeviceList");
    if (items.empty()) return;
    std::vector<int> devices;
    for (const Item* item : items) {
      if (item->text == "-1" && items.size() == 1) break;
      devices.push_back(static_cast<int>(std::min<int64_t>(item->count("a device"), INT32_MAX)));
    }
    workload.devices = devices;
  }

  void read_group(const Item& group) {
    const size_t before = entries_.size();
    if (const Item* parameters = group.find("BenchmarkFinalParameters")) {
      for (const Item* parameter : parameters->items("BenchmarkFinalParameters")) {
        const Item* sizes = parameter->find("ProblemSizes");
        if (sizes == nullptr) continue;
        for (const Item* entry : sizes->items("ProblemSizes")) read_entry(*entry);
      }
    }
    if (entries_.size() == before)
      group.fail("the group has no ProblemSizes in BenchmarkFinalParameters");
  }

  void read_exact(const Item& exact, Entry& entry) const {
    const Item* sizes = exact.kind == Item::Kind::map ? exact.find("sizes") : &exact;
    if (sizes == nullptr) exact.fail("Exact has no sizes");
    for (const Item* size : sizes->items("Exact")) entry.axes.push_back({{size->count("a size")}});
    if (const Item* count = exact.find("count")) entry.calls = count->count("count");
    if (sizes == &exact || entry.axes.size() != indices()) return;
    for (const Text key : {"stridesD", "stridesC", "stridesA", "stridesB"}) {
      const Item* strides = exact.find(key);
      const bool has_ld = strides != nullptr && strides->items(key).size() > 1 &&
                          strides->children[1]->text != "-1";
      entry.axes.push_back({{has_ld ? strides->children[1]->count(key) : 0}});
    }
  }

  void read_entry(const Item& node) {
    Entry entry = {types_.size() - 1, is_batched_};
    const Item* range = node.find("Range");
    if (const Item* exact = node.find("Exact")) {
      read_exact(*exact, entry);
    } else if (range != nullptr && !range->items("Range").empty()) {
      if (range->children.size() > indices() + 4) node.fail("Range has too many axes");
      for (const Item* axis : range->children) entry.axes.push_back(range_axis(*axis));
      if (entry.axes.size() < indices()) entry.axes.resize(indices());
      entry.axes.resize(indices() + 4, {{0}});
    } else if (node.find("MinStride") != nullptr) {
      return;
    } else {
      node.fail("an entry of ProblemSizes must be Exact, Range or MinStride, with its sizes");
    }
    if (entry.axes.size() != indices() && entry.axes.size() != indices() + 4) {
      node.fail(
          "Exact has {} numbers; with Batched {} it must have {}, and may add four leading "
          "dimensions",
          entry.axes.size(), is_batched_, is_batched_ ? "m, n, batch and k" : "m, n and k");
    }
    for (size_t index = 0; index < entry.axes.size(); ++index) {
      const Axis& axis = entry.axes[index];
      if (axis.values.empty() && axis.copies >= index) {
        node.fail(
            "a bare {0} in a Range copies that index, which must be an earlier one; the size is "
            "written [{0}]",
            axis.copies);
      }
      entry.problems *= std::max<int64_t>(std::ssize(axis.values), 1);
      if (total_ + entry.problems > kMostProblems)
        node.fail("the file expands to more than a million problems");
    }
    total_ += entry.problems;
    entries_.push_back(std::move(entry));
  }

  size_t indices() const { return is_batched_ ? 4 : 3; }

  std::vector<Problem> types_;
  bool is_batched_ = false;
  std::vector<Entry> entries_;
  int64_t total_ = 0;
};

void read_profile(const Item& root, Workload& workload) {
  for (const Item* call : root.items("a profile")) {
    if (call->kind != Item::Kind::map) call->fail("a call in a profile must be a map");
    Fields fields;
    for (size_t i = 0; i + 1 < call->children.size(); i += 2) {
      fields.emplace_back(call->children[i]->text, call->children[i + 1]->text);
    }
    call->blame([&] { add_profiled_call(fields, workload); });
  }
}

}  // namespace

bool is_yaml_workload(Text line) {
  if (line.starts_with('#')) return false;
  const auto has = [&](Text part) { return line.find(part) != Text::npos; };
  if (line.starts_with("BenchmarkProblems") || has("\"BenchmarkProblems\"")) return has(":");
  // Not a sentence that ends in "function: matmul".
  const Text key = line.substr(std::min(line.find_first_not_of("- \"'"), line.size()));
  return names_profiled_function(line) &&
         (key.starts_with("function") || key.starts_with("rocblas_") || has(","));
}

void read_yaml(const std::string& text, Workload& workload) {
  const Tree tree(text);
  Tensile tensile;
  for (const Item* root : tree.documents) {
    if (root->kind == Item::Kind::map) {
      tensile.read(*root, workload);
    } else {
      read_profile(*root, workload);
    }
  }
  tensile.expand(workload);
}

}  // namespace narrowcast::workloads
