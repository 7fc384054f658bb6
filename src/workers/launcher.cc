#include "workers/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "formats/names.h"
#include "runtime/check.h"

namespace narrowcast::workers {
namespace {

constexpr const char* kUsed = "NARROWCAST_PINNED";
constexpr const char* kSlurmTasks = "SLURM_STEP_TASKS_PER_NODE";

struct Launcher {
  const char* number;
  const char* count;
  std::string_view prefix = {};  // before the number

  bool is_slurm() const { return std::string_view(count) == kSlurmTasks; }
  std::string mark() const {
    return fmt::format("{}={}/{}", number, *variable(number), variable(count).value_or(""));
  }
};

// Launchers nest and variables are inherited, so the usual innermost comes first.
constexpr auto kLaunchers = std::to_array<Launcher>({
    {"PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "gw"},
    {"LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"},
    {"SLURM_LOCALID", kSlurmTasks},
});

bool is_present(const Launcher& launcher) {
  const std::string number = variable(launcher.number).value_or("");
  // A batch script has a SLURM_LOCALID of 0 and no step; PyTorch's -1 means no launcher.
  const bool is_batch_script = launcher.is_slurm() && number == "0" && !variable(kSlurmTasks);
  return !number.empty() && number != "-1" && number != "master" && !is_batch_script;
}

// "2(x3),1" gives three nodes two tasks each, and the fourth one.
std::optional<int> slurm_tasks_here() {
  int64_t node = natural(variable("SLURM_NODEID").value_or("")).value_or(0);
  for (const std::string& item : split(variable(kSlurmTasks).value_or(""), ',')) {
    const size_t repeat = item.find("(x");
    node -= repeat == std::string::npos ? 1 : std::strtol(&item[repeat + 2], nullptr, 10);
    if (node < 0) return natural(item.substr(0, repeat));
  }
  return std::nullopt;
}

Seat seat_from(const Launcher& launcher) {
  const std::string text = *variable(launcher.number);
  const auto index = text.starts_with(launcher.prefix)
                         ? natural(text.substr(launcher.prefix.size()))
                         : std::nullopt;
  if (!index) {
    runtime::refuse("{} is {}; it must be a worker's number, such as {}0", launcher.number,
                    formats::quote(text), launcher.prefix);
  }
  const auto count =
      launcher.is_slurm() ? slurm_tasks_here() : natural(variable(launcher.count).value_or(""));
  return {*index, count == 0 ? std::nullopt : count};
}

bool started_with(pid_t process, const std::string& assignment) {
  std::ifstream file(fmt::format("/proc/{}/environ", process));
  for (std::string entry; std::getline(file, entry, '\0');) {
    if (entry == assignment) return true;
  }
  return false;
}

pid_t parent_of(pid_t process) {
  std::ifstream file(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("PPid:")) return natural(trimmed(line.substr(5))).value_or(0);
  }
  return 0;
}

// Most launchers do not say that they have bound a rank, but their own mask is then the wider.
bool is_narrower_than(const Launcher& launcher, const Cpus& cpus) {
  const std::string assignment = fmt::format("{}={}", launcher.number, *variable(launcher.number));
  pid_t ancestor = getppid();
  while (ancestor > 0 && started_with(ancestor, assignment)) ancestor = parent_of(ancestor);
  return ancestor > 0 && affinity_of(ancestor).size() > cpus.size();
}

Seat seat_on_cpus(const Launcher& launcher, const Seat& on_host, const Cpus& cpus) {
  if (!launcher.is_slurm()) {
    const bool says_bound = std::string_view(launcher.number).starts_with("OMPI_") &&
                            variable("OMPI_MCA_orte_bound_at_launch");
    return says_bound || is_narrower_than(launcher, cpus) ? Seat() : on_host;
  }
  if (variable("SLURM_CPU_BIND_TYPE").value_or("none") == "none") return on_host;
  // A mask for each task of the node. Several tasks may have been given the same one.
  const auto masks = split(variable("SLURM_CPU_BIND_LIST").value_or(""), ',');
  if (masks.empty() || !on_host.count) return {};
  Seat seat = {0, 0};
  for (int task = 0; task < *on_host.count; ++task) {
    if (masks[task % masks.size()] != masks[on_host.index % masks.size()]) continue;
    seat.index += task < on_host.index ? 1 : 0;
    ++*seat.count;
  }
  return seat.count == 0 ? Seat() : seat;
}

}  // namespace

Launch current_launch(const Cpus& cpus) {
  const auto used = split(variable(kUsed).value_or(""), ' ');
  for (const Launcher& launcher : kLaunchers) {
    if (!is_present(launcher) || std::ranges::count(used, launcher.mark()) > 0) continue;
    const Seat seat = seat_from(launcher);
    return {seat, seat_on_cpus(launcher, seat, cpus),
            launcher.is_slurm() && variable("SLURM_GPUS_PER_TASK")};
  }
  return {};
}

Variables mark_launchers_used() {
  std::string marks;
  for (const Launcher& launcher : kLaunchers) {
    if (is_present(launcher)) marks.append(marks.empty() ? "" : " ").append(launcher.mark());
  }
  return marks.empty() ? Variables() : Variables{{kUsed, marks}};
}

int launched_ranks() {
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const auto count = natural(variable(name).value_or(""))) return std::max(*count, 1);
  }
  return 1;
}

bool is_rank_variable(std::string_view name) {
  constexpr auto kPrefixes = std::to_array<std::string_view>(
      {"OMPI_", "ORTE_", "PRTE_", "PMIX_", "PMI_", "MPI_LOCAL", "HYDRA_", "MV2_COMM_WORLD_",
       "PALS_", "SLURM_STEP", "SLURM_LOCALID", "SLURM_PROCID"});
  return std::ranges::any_of(kPrefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

}  // namespace narrowcast::workers
