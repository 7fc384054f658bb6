#pragma once

#include <string>

#include "narrowcast/error.h"

namespace narrowcast {

enum class TuneMode {
  on,      ///< tune a problem that the store lacks
  cached,  ///< use the store, and never time
  off,     ///< use neither
};

/// Process-wide. Each starts from the environment variable named beside it.
struct Settings {
  TuneMode tune = TuneMode::on;  ///< NARROWCAST_TUNE
  std::string store;             ///< NARROWCAST_STORE; empty is the file in the XDG cache folder
  std::string kernel;            ///< NARROWCAST_KERNEL: "provider", "kernel" or "provider/kernel"
  bool deterministic = false;    ///< NARROWCAST_DETERMINISTIC
  bool log = false;              ///< NARROWCAST_LOG=info
};

NARROWCAST_API Settings settings();
NARROWCAST_API void configure(const Settings& settings);

}  // namespace narrowcast
