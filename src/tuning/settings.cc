#include "tuning/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <set>
#include <sstream>

#include "formats/names.h"
#include "runtime/check.h"
#include "runtime/locks.h"
#include "tuning/host.h"
#include "tuning/recorder.h"

namespace narrowcast {
namespace tuning {
namespace {

// In the order of TuneMode.
constexpr auto kModeNames =
    std::to_array<std::string_view>({"on", "cached", "off", "record", "resume"});
constexpr auto kSwitchNames = std::to_array<std::string_view>({"0", "1"});
constexpr auto kLogNames = std::to_array<std::string_view>({"off", "info"});

constinit std::atomic<bool> recording = false;

struct State {
  runtime::DataLock lock;
  std::optional<Settings> settings;
  std::atomic<uint64_t> generation = 0;
  std::set<std::string> warned;
};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// The position of a variable's value in `known`; the first if it is unset or empty.
int choice_of(const char* name, std::span<const std::string_view> known) {
  const std::string value = variable(name);
  if (value.empty()) return 0;
  const auto found = std::ranges::find(known, value);
  if (found == known.end()) {
    runtime::refuse("{} is {}; it must be one of {}", name, formats::quote(value),
                    fmt::join(known, ", "));
  }
  return static_cast<int>(found - known.begin());
}

std::vector<std::string> paths_of(const char* name) {
  std::vector<std::string> paths;
  std::istringstream list(variable(name));
  for (std::string path; std::getline(list, path, ':');) {
    if (!path.empty()) paths.push_back(path);
  }
  return paths;
}

std::string named_store(const Settings& settings) {
  if (!settings.store.empty()) return settings.store;
  // The XDG specification has relative paths ignored.
  const std::string cache = variable("XDG_CACHE_HOME");
  if (cache.starts_with('/')) return cache + "/narrowcast/tuning.sqlite";
  const std::string home = variable("HOME");
  return home.starts_with('/') ? home + "/.cache/narrowcast/tuning.sqlite" : "";
}

// In one piece, so that the lines of threads and processes do not mix.
void print_line(std::string_view message) {
  std::fputs(fmt::format("narrowcast: {}\n", message).c_str(), stderr);
}

}  // namespace

Settings settings_from_environment() {
  return {.tune = static_cast<TuneMode>(choice_of("NARROWCAST_TUNE", kModeNames)),
          .store = variable("NARROWCAST_STORE"),
          .kernel = variable("NARROWCAST_KERNEL"),
          .deterministic = choice_of("NARROWCAST_DETERMINISTIC", kSwitchNames) == 1,
          .log = choice_of("NARROWCAST_LOG", kLogNames) == 1,
          .shipped_stores = paths_of("NARROWCAST_SHIPPED_STORES")};
}

uint64_t settings_generation() { return runtime::immortal<State>().generation; }

bool is_recording() { return recording.load(std::memory_order_relaxed); }

std::string store_path(const Settings& settings) {
  return file_of_this_host(named_store(settings));
}

void log(const Settings& settings, std::string_view message) {
  if (settings.log) print_line(message);
}

void warn_once(const std::string& topic, std::string_view message) {
  auto& state = runtime::immortal<State>();
  {
    const std::lock_guard guard(state.lock);
    if (!state.warned.insert(topic).second) return;
  }
  print_line(fmt::format("warning: {}", message));
}

}  // namespace tuning

Settings settings() {
  auto& state = runtime::immortal<tuning::State>();
  const std::lock_guard guard(state.lock);
  if (!state.settings) {
    state.settings = tuning::settings_from_environment();
    tuning::recording = state.settings->tune == TuneMode::record;
  }
  return *state.settings;
}

void configure(const Settings& settings) {
  const auto mode = static_cast<size_t>(settings.tune);
  if (mode >= tuning::kModeNames.size()) {
    runtime::refuse("configure: the tune mode is {}; it must be one of {}",
                    static_cast<int>(settings.tune), fmt::join(tuning::kModeNames, ", "));
  }
  if (tuning::is_recording()) tuning::flush_counts();
  auto& state = runtime::immortal<tuning::State>();
  const std::lock_guard guard(state.lock);
  state.settings = settings;
  tuning::recording = settings.tune == TuneMode::record;
  ++state.generation;
}

}  // namespace narrowcast
