#pragma once

#include <cstdint>

#include "narrowcast/plugin.h"

namespace narrowcast::cpu {

extern const nc_device_table kDeviceTable;

struct Caches {
  int64_t level2;
  int64_t last_level;
};
const Caches& caches();

}  // namespace narrowcast::cpu
