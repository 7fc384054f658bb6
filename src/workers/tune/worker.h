// The process that runs kernels for `tune`, and how its rank reaches it.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <string_view>

namespace narrowcast::workers {

// The first argument of a worker. A device and a share of its memory follow.
inline constexpr std::string_view kWorkerArgument = "--tune-worker";
inline constexpr int kSocketDescriptor = 3;
inline constexpr int kPulseDescriptor = 4;

// In shared memory: a message for each step would wake the rank during a measurement.
struct Pulse {
  std::atomic<uint64_t> steps;
  char candidate[1024];  // empty between candidates; read only once the worker is dead
  std::atomic<bool> in_kernel;
};

// Null if the descriptor is no such memory.
Pulse* map_pulse(int descriptor);

// A length, then the bytes. False if the other side is gone.
bool send_frame(int socket, const std::string& bytes);
// Adds what the socket holds to `buffer`, waiting for some. False at its end.
bool receive_some(int socket, std::string& buffer);
std::optional<std::string> take_frame(std::string& buffer);

// Carries out orders until the rank closes the socket or dies.
void serve_orders(const std::string& device, double memory_share);

}  // namespace narrowcast::workers
