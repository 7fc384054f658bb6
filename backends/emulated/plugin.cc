#include "gpu/provider.h"

extern "C" const nc_plugin* narrowcast_plugin(nc_error* error) {
  return narrowcast::gpu::open_plugin("emulated", nullptr, error);
}
