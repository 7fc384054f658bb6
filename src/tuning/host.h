// Stores in folders that several hosts share, where a lock may not reach the other hosts.
#pragma once

#include <cstdint>
#include <string>

namespace narrowcast::tuning {

struct Host {
  std::string (*name)();
  // statfs's f_type for a path that exists.
  uint32_t (*file_system_of)(const std::string& path);
};

// For tests. It must outlive its use; null brings back the real host.
void pretend_host(const Host* host);

// `path` need not exist yet.
bool is_on_network(const std::string& path);

// `path` itself on a local disk; on a network file system "tuning.sqlite" becomes
// "tuning.HOST.sqlite".
std::string file_of_this_host(const std::string& path);

}  // namespace narrowcast::tuning
