// The GPUs that a job was given: its visibility masks, read as each vendor's runtime reads them.
#pragma once

#include <array>
#include <cstdint>

#include "workers/environment.h"

namespace narrowcast::workers {

enum class Vendor : uint8_t { cpu, amd, nvidia, metax, emulated };
// In that order. A kind is the "cuda" in "cuda:0".
inline constexpr auto kVendorNames =
    std::to_array<std::string_view>({"cpu", "amd", "nvidia", "metax", "emulated"});
inline constexpr auto kVendorKinds =
    std::to_array<std::string_view>({"cpu", "hip", "cuda", "maca", "emulated"});

// One that this process could open if it had no mask.
struct Gpu {
  std::string file;  // under /dev; empty if unknown, as is the next
  std::string uuid;
};

// From the device files below `root`, without opening any. None if the driver has no such files.
std::vector<Gpu> find_gpus(Vendor vendor, const std::string& root = "");
// The vendor of this host's GPUs; with several, the masks decide.
Vendor installed_vendor(const std::string& root = "");
// The vendor that the masks alone suggest.
Vendor masked_vendor();

struct GpuSlice {
  std::vector<std::string> entries;  // never none; spelt as in the outermost mask
  std::vector<std::string> warnings;
};

// With no `gpus`, a mask is taken at its word. Throws InvalidArgument, naming the variable, if no
// device is left.
GpuSlice resolve_masks(Vendor vendor, const std::vector<Gpu>& gpus);

// Every layer of masks, for a process that is to see that entry alone.
Variables masks_for(Vendor vendor, const std::string& entry);

}  // namespace narrowcast::workers
