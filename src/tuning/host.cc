#include "tuning/host.h"

#include <sys/utsname.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>

namespace narrowcast::tuning {
namespace {

namespace fs = std::filesystem;

// Spelled out, since linux/magic.h lacks the file systems that live outside the kernel.
constexpr auto kNetworkFileSystems = std::to_array<uint32_t>({
    0x00006969,  // NFS, and what is built on it
    0x0BD00BD0,  // Lustre
    0x47504653,  // GPFS
    0x19830326,  // BeeGFS
    0x00C36400,  // Ceph
    0xAAD7AAEA,  // PanFS
    0x0000517B,  // SMB
    0xFE534D42,  // SMB2
    0xFF534D42,  // CIFS
    0x65735546,  // FUSE: sshfs, GlusterFS, DAOS, virtiofs, object stores
    0x01021997,  // 9P
    0x5346414F,  // OpenAFS
    0x6B414653,  // the kernel's AFS
    0x73757245,  // Coda
    0x01161970,  // GFS2
    0x7461636F,  // OCFS2
    0xBEEFDEAD,  // StorNext
});

std::string real_name() {
  utsname names{};
  return uname(&names) == 0 ? names.nodename : "";
}

uint32_t real_file_system(const std::string& path) {
  struct statfs status {};
  return statfs(path.c_str(), &status) == 0 ? static_cast<uint32_t>(status.f_type) : 0;
}

constexpr Host kRealHost = {real_name, real_file_system};
constinit std::atomic<const Host*> current_host = &kRealHost;

}  // namespace

void pretend_host(const Host* host) { current_host = host != nullptr ? host : &kRealHost; }

bool is_on_network(const std::string& path) {
  std::error_code ignored;  // whoever opens the file reports it
  fs::path place = fs::absolute(path, ignored);
  while (place.has_relative_path() && !fs::exists(place, ignored)) place = place.parent_path();
  return std::ranges::count(kNetworkFileSystems, current_host.load()->file_system_of(place)) != 0;
}

std::string file_of_this_host(const std::string& path) {
  std::error_code ignored;
  if (path.empty() || fs::is_directory(path, ignored) || !is_on_network(path)) return path;
  std::string suffix = ".";
  suffix += current_host.load()->name();
  std::ranges::replace(suffix, '/', '_');
  fs::path file = path;
  // The name that `store list` printed may be given back.
  if (file.stem().string().ends_with(suffix) || path.ends_with(suffix)) return path;
  return file.replace_filename(file.stem().string() + suffix + file.extension().string());
}

}  // namespace narrowcast::tuning
