// Telling a file's kind by its content.
#include "workloads/workload.h"

#include <sys/stat.h>

#include <cstring>
#include <fstream>

#include "runtime/check.h"
#include "tuning/host.h"
#include "tuning/store.h"
#include "workloads/readers.h"

namespace narrowcast::workloads {
namespace {

constexpr size_t kMostYamlBytes = 64 << 20;

// False if no line tells the kind.
bool read_text(Lines& lines, std::string_view file_name, Workload& workload) {
  std::string yaml;
  const auto keep = [&] {
    if (yaml.size() <= kMostYamlBytes) yaml.append(lines.text()).push_back('\n');
  };
  while (lines.advance()) {
    const std::string_view line = trim(lines.text());
    keep();
    if (is_table_header(line)) {
      read_table(lines, file_name, workload);
    } else if (is_tunable_op_row(line)) {
      read_tunable_op(lines, workload);
    } else if (is_logged_call(line)) {
      read_log(lines, workload);
    } else if (is_yaml_workload(line)) {
      while (yaml.size() <= kMostYamlBytes && lines.advance()) keep();
      if (yaml.size() > kMostYamlBytes) throw Broken("a YAML file may hold at most 64 MiB");
      read_yaml(yaml, workload);
    } else {
      continue;
    }
    return true;
  }
  return false;
}

void read_recording(const std::string& path, Workload& workload) {
  const size_t before = workload.recorded.size();
  add_recorded(tuning::contents_of_input(path).tallies, workload);
  if (workload.recorded.size() > before) return;
  runtime::refuse("{}: this store has no recorded problem; run with NARROWCAST_TUNE=record first",
                  path);
}

}  // namespace

void read_workload(std::istream& text, const std::string& name, Workload& workload) {
  Lines lines(text);
  try {
    if (read_text(lines, name.substr(name.rfind('/') + 1), workload)) return;
  } catch (const Broken& fault) {
    const int64_t line = fault.line > 0 ? fault.line : lines.number();
    runtime::refuse("{}{}: {}", name, line > 0 ? fmt::format(":{}", line) : "", fault.what());
  }
  if (lines.number() == 0) runtime::refuse("{}: it is empty", name);
  runtime::refuse(
      "{}: it holds no workload; wanted are Tensile YAML, hipblaslt-bench or rocblas-bench "
      "commands or profiles, TunableOp CSV, a CSV file with the header M,N,K, or a tuning store",
      name);
}

void read_workload(const std::string& path, Workload& workload) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) {
    const std::string reason = std::strerror(errno);
    // On a network file system, that is where a recording into `path` went.
    const std::string own = tuning::file_of_this_host(path);
    if (tuning::is_store_file(own)) return read_recording(own, workload);
    runtime::refuse("{}: {}", path, reason);
  }
  if (S_ISDIR(status.st_mode)) runtime::refuse("{}: it is a folder; name the files in it", path);
  if (tuning::is_store_file(path)) return read_recording(path, workload);
  std::ifstream file(path, std::ios::binary);
  if (!file) runtime::refuse("{}: {}", path, std::strerror(errno));
  read_workload(file, path, workload);
}

}  // namespace narrowcast::workloads
