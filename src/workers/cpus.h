// The CPUs that a job was given: its affinity mask.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace narrowcast::workers {

using Cpus = std::vector<int>;  // ascending
using Cores = std::vector<Cpus>;

// Of a thread; 0 is the caller. Empty if it cannot be read.
Cpus affinity_of(pid_t thread);
bool set_affinity(pid_t thread, const Cpus& cpus);
// What this process may use.
Cpus own_cpus();
// Moves every thread of this process, and sizes OpenMP's pool.
void confine_process(const Cpus& cpus, int threads);

// Groups hardware threads by core, and orders the cores by socket.
Cores cores_of(const Cpus& cpus, const std::string& root = "");
// One of `workers` parts. Parts are whole cores while there are enough, and overlap only when
// there are more workers than CPUs.
Cpus share_of(const Cores& cores, int worker, int workers);

// "0-3,8"
std::string cpus_text(const Cpus& cpus);

}  // namespace narrowcast::workers
