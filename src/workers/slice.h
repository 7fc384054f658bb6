// Who gets which device. `pin`, `tune` and `train` all ask here.
#pragma once

#include "narrowcast/pin.h"
#include "workers/launcher.h"
#include "workers/masks.h"
#include "workers/world.h"

namespace narrowcast::workers {

// The devices that this job has on this host.
class Slice {
 public:
  explicit Slice(Vendor vendor, std::optional<int> device_count = {});

  // GPUs, or hardware threads.
  int size() const;
  const Cpus& cpus() const { return cpus_; }
  // This rank among those of its host that were given the very same devices. Collective.
  Seat seat_in(World& world) const;
  // Entry `index` mod `size`, or that one of `count` parts of the CPUs.
  Pinning share(const Seat& seat) const;

 private:
  Vendor vendor_;
  std::vector<Gpu> gpus_;
  GpuSlice masks_;
  Cpus cpus_;
};

// None for a back end whose masks are not known.
std::optional<Vendor> vendor_of_kind(std::string_view kind);

// What `pin` would do.
Pinning plan_pin(const PinOptions& options);
void apply(const Pinning& pinning);

// Pins a rank to its device of a kind such as "cpu" or "cuda", and returns the name that the
// device has from then on. Collective, and to be called before any device is used.
std::string pin_rank(World& world, std::string_view kind);

// The devices of a kind that the plug-ins offer. Starts their runtimes.
int count_devices(std::string_view kind);

}  // namespace narrowcast::workers
