#pragma once

#include <string>
#include <vector>

#include "narrowcast/error.h"

namespace narrowcast {

enum class TuneMode {
  on,      ///< tune a problem that the store lacks
  cached,  ///< use the store, and never time
  off,     ///< use neither
  record,  ///< as cached, and note each problem in the store, with its number of calls
  resume,  ///< as on, and go on with searches that were cut short
};

/// Process-wide. Each starts from the environment variable named beside it.
struct Settings {
  TuneMode tune = TuneMode::on;  ///< NARROWCAST_TUNE
  std::string store;             ///< NARROWCAST_STORE; empty is the file in the XDG cache folder
  std::string kernel;            ///< NARROWCAST_KERNEL: "provider", "kernel" or "provider/kernel"
  bool deterministic = false;    ///< NARROWCAST_DETERMINISTIC
  bool log = false;              ///< NARROWCAST_LOG=info
  /// NARROWCAST_SHIPPED_STORES, separated by colons: read after `store`, and never written.
  std::vector<std::string> shipped_stores{};
};

NARROWCAST_API Settings settings();
NARROWCAST_API void configure(const Settings& settings);

}  // namespace narrowcast
