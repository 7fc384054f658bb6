#include "workers/cpus.h"

#include <dirent.h>
#include <fmt/format.h>
#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "narrowcast/error.h"
#include "workers/environment.h"

namespace narrowcast::workers {
namespace {

// Linux supports up to 8192 CPUs, and cpu_set_t holds 1024.
constexpr int kMostCpus = 8192;
using CpuSet = cpu_set_t[kMostCpus / CPU_SETSIZE];

// The first number in one of a CPU's topology files.
int topology(const std::string& root, int cpu, const char* file, int fallback) {
  std::ifstream text(fmt::format("{}/sys/devices/system/cpu/cpu{}/topology/{}", root, cpu, file));
  int number = 0;
  return text >> number ? number : fallback;
}

}  // namespace

Cpus affinity_of(pid_t thread) {
  CpuSet set = {};
  Cpus cpus;
  if (sched_getaffinity(thread, sizeof set, set) != 0) return cpus;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof set, set)) cpus.push_back(cpu);
  }
  return cpus;
}

bool set_affinity(pid_t thread, const Cpus& cpus) {
  CpuSet set = {};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof set, set);
  return sched_setaffinity(thread, sizeof set, set) == 0;
}

Cpus own_cpus() {
  // With OMP_PROC_BIND, OpenMP has bound this thread to the first of its places.
  Cpus cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t first = cpus.size();
    cpus.resize(first + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, &cpus[first]);
  }
  std::ranges::sort(cpus);
  cpus.erase(std::unique(cpus.begin(), cpus.end()), cpus.end());
  if (cpus.empty()) cpus = affinity_of(0);
  if (cpus.empty()) throw Error(fmt::format("reading the CPU affinity: {}", std::strerror(errno)));
  return cpus;
}

void confine_process(const Cpus& cpus, int threads) {
  if (!set_affinity(0, cpus)) {
    throw Error(fmt::format("moving to CPUs {}: {}", cpus_text(cpus), std::strerror(errno)));
  }
  // Libraries such as OpenBLAS start their threads as they load.
  if (DIR* tasks = opendir("/proc/self/task")) {
    while (const dirent* task = readdir(tasks)) {
      if (const auto thread = natural(task->d_name)) set_affinity(*thread, cpus);
    }
    closedir(tasks);
  }
  omp_set_num_threads(threads);
}

Cores cores_of(const Cpus& cpus, const std::string& root) {
  std::map<std::pair<int, int>, Cpus> by_place;
  for (const int cpu : cpus) {
    by_place[{topology(root, cpu, "physical_package_id", 0),
              topology(root, cpu, "thread_siblings_list", cpu)}]
        .push_back(cpu);
  }
  Cores cores;
  for (const auto& [place, core] : by_place) cores.push_back(core);
  return cores;
}

Cpus share_of(const Cores& cores, int worker, int workers) {
  Cores units = cores;
  if (workers > std::ssize(cores)) {
    units.clear();
    for (const Cpus& core : cores) {
      for (const int cpu : core) units.push_back({cpu});
    }
  }
  const int64_t count = std::ssize(units);
  if (workers > count) return units[worker % count];
  const int64_t part = worker % workers;
  Cpus share;
  for (int64_t unit = part * count / workers; unit < (part + 1) * count / workers; ++unit) {
    share.insert(share.end(), units[unit].begin(), units[unit].end());
  }
  std::ranges::sort(share);
  return share;
}

std::string cpus_text(const Cpus& cpus) {
  std::string text;
  for (size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? "," : "", cpus[first]);
    if (last > first) text += fmt::format("-{}", cpus[last]);
  }
  return text;
}

}  // namespace narrowcast::workers
