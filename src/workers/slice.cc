#include "workers/slice.h"

#include <dirent.h>
#include <fmt/ranges.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>

#include "formats/names.h"
#include "runtime/check.h"
#include "tuning/settings.h"

namespace narrowcast {
namespace workers {
namespace {

constexpr const char* kThreads = "OMP_NUM_THREADS";
constexpr int kMostDevices = 1 << 16;

Vendor chosen_vendor(const std::string& name) {
  if (!name.empty())
    return static_cast<Vendor>(formats::index_of_name("vendor", name, kVendorNames));
  const Vendor installed = installed_vendor();
  return installed != Vendor::cpu ? installed : masked_vendor();
}

void require_range(const char* name, std::optional<int> value, int least, int most) {
  if (value && (*value < least || *value > most)) {
    runtime::refuse("pin: {} is {}; it must be from {} to {}", name, *value, least, most);
  }
}

// A runtime reads the masks once, when it opens one of these. Monitoring libraries open others.
std::optional<std::string> open_driver_file() {
  std::optional<std::string> found;
  DIR* descriptors = opendir("/proc/self/fd");
  if (descriptors == nullptr) return found;
  while (const dirent* entry = readdir(descriptors)) {
    char path[32] = {};
    if (readlinkat(dirfd(descriptors), entry->d_name, path, sizeof path - 1) < 0) continue;
    for (const std::string_view driver : {"/dev/kfd", "/dev/nvidia-uvm", "/dev/mxcd"}) {
      if (path == driver) found = driver;
    }
  }
  closedir(descriptors);
  return found;
}

}  // namespace

Slice::Slice(Vendor vendor, std::optional<int> device_count) : vendor_(vendor) {
  if (vendor == Vendor::cpu) {
    cpus_ = own_cpus();
    return;
  }
  gpus_ = find_gpus(vendor);
  if (device_count && *device_count != std::ssize(gpus_)) gpus_.assign(*device_count, {});
  masks_ = resolve_masks(vendor, gpus_);
}

int Slice::size() const {
  return static_cast<int>(vendor_ == Vendor::cpu ? cpus_.size() : masks_.entries.size());
}

Seat Slice::seat_in(World& world) const {
  // Under a device cgroup every rank's mask is "0", and only the device files differ.
  std::string mine =
      fmt::format("{} {} {}", world.host(), cpus_text(cpus_), fmt::join(masks_.entries, ","));
  for (const Gpu& gpu : gpus_) mine.append(" ").append(gpu.file);
  const std::vector<std::string> all = world.gather(mine);
  return {static_cast<int>(std::count(all.begin(), all.begin() + world.rank(), mine)),
          static_cast<int>(std::ranges::count(all, mine))};
}

Pinning Slice::share(const Seat& seat) const {
  Pinning pinning = {std::string(kVendorNames.at(static_cast<size_t>(vendor_))),
                     seat.index,
                     "",
                     {},
                     {},
                     masks_.warnings};
  if (vendor_ != Vendor::cpu) {
    pinning.device = masks_.entries[seat.index % size()];
    pinning.env = masks_for(vendor_, pinning.device);
    return pinning;
  }
  const Cores cores = cores_of(cpus_);
  pinning.cpus = share_of(cores, seat.index, seat.count.value_or(cores.size()));
  pinning.device = cpus_text(pinning.cpus);
  // The user may want fewer threads than CPUs.
  const auto most = static_cast<int>(pinning.cpus.size());
  const int wanted = natural(variable(kThreads).value_or("")).value_or(0);
  pinning.env = mark_launchers_used();
  pinning.env[kThreads] = std::to_string(wanted > 0 ? std::min(wanted, most) : most);
  return pinning;
}

std::optional<Vendor> vendor_of_kind(std::string_view kind) {
  const auto* const found = std::ranges::find(kVendorKinds, kind);
  if (found == kVendorKinds.end()) return std::nullopt;
  return static_cast<Vendor>(found - kVendorKinds.begin());
}

Pinning plan_pin(const PinOptions& options) {
  require_range("the worker's number", options.worker, 0, INT32_MAX);
  require_range("the number of workers", options.workers, 1, INT32_MAX);
  require_range("the device count", options.device_count, 1, kMostDevices);
  const Vendor vendor = chosen_vendor(options.vendor);
  const Slice slice(vendor, options.device_count);
  if (options.worker) return slice.share({*options.worker, options.workers});

  const Launch launch = current_launch(own_cpus());
  Seat seat = vendor == Vendor::cpu ? launch.on_cpus : launch.on_host;
  if (options.workers && seat.count == launch.on_host.count) seat.count = options.workers;
  const bool keeps_masks = vendor != Vendor::cpu && launch.owns_gpus;
  Pinning pinning = slice.share(keeps_masks ? Seat() : seat);
  if (keeps_masks) pinning.env.clear();
  pinning.worker = launch.on_host.index;
  return pinning;
}

void apply(const Pinning& pinning) {
  for (const auto& [name, value] : pinning.env) setenv(name.c_str(), value.c_str(), 1);
  if (!pinning.cpus.empty()) confine_process(pinning.cpus, *natural(pinning.env.at(kThreads)));
}

namespace {

// For a process that goes on as it is, with the runtimes that it has started.
void apply_in_place(Pinning& pinning) {
  if (pinning.cpus.empty()) {
    const auto differs = [](const auto& mask) {
      return variable(mask.first.c_str()) != mask.second;
    };
    const auto driver = open_driver_file();
    if (driver && std::ranges::any_of(pinning.env, differs)) {
      throw Error(fmt::format("pin: it is too late, since a GPU runtime has opened {}", *driver));
    }
  } else if (omp_get_num_places() > 0 && pinning.cpus != own_cpus()) {
    pinning.warnings.emplace_back(
        "OpenMP binds its threads to the places that it started with; unset OMP_PROC_BIND and "
        "OMP_PLACES, or start the program through `narrowcast pin`");
  }
  apply(pinning);
}

}  // namespace

std::string pin_rank(World& world, std::string_view kind) {
  const auto vendor = vendor_of_kind(kind);
  if (!vendor)
    return fmt::format("{}:{}", kind, world.local_rank() % std::max(count_devices(kind), 1));
  if (world.size() > 1) {
    const Slice slice(*vendor);
    Pinning pinning = slice.share(slice.seat_in(world));
    apply_in_place(pinning);
    for (const std::string& warning : pinning.warnings) tuning::warn_once(warning, warning);
  }
  return vendor == Vendor::cpu ? "cpu" : fmt::format("{}:0", kind);
}

int count_devices(std::string_view kind) {
  const std::string prefix = fmt::format("{}:", kind);
  return static_cast<int>(std::ranges::count_if(
      Device::all(), [&](Device device) { return device.name().starts_with(prefix); }));
}

}  // namespace workers

Pinning pin(const PinOptions& options) {
  Pinning pinning = workers::plan_pin(options);
  workers::apply_in_place(pinning);
  return pinning;
}

}  // namespace narrowcast
