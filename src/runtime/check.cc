#include "runtime/check.h"

#include <cstring>

namespace narrowcast::runtime {

std::string reason_of(const nc_error& error) {
  const size_t length = strnlen(error.message, sizeof error.message);
  return length == 0 ? "no reason given" : std::string(error.message, length);
}

void raise(nc_status status, std::string_view what, const nc_error& error) {
  const std::string message = fmt::format("{}: {}", what, reason_of(error));
  if (status == NC_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw Error(message);
}

std::string shape_text(Sizes shape) {
  std::string text;
  for (const int64_t size : shape)
    text.append(text.empty() ? "" : "x").append(std::to_string(size));
  return shape.empty() ? "a scalar" : text;
}

std::string bytes_text(double bytes) {
  for (const char* unit : {"B", "KiB", "MiB", "GiB"}) {
    if (bytes < 1024) return fmt::format("{:.4g} {}", bytes, unit);
    bytes /= 1024;
  }
  return fmt::format("{:.4g} TiB", bytes);
}

int checked_axis(std::string_view what, int axis, int rank) {
  if (axis < -rank || axis >= rank) {
    refuse("{}: axis is {}; it must be from {} to {}", what, axis, -rank, rank - 1);
  }
  return axis < 0 ? axis + rank : axis;
}

}  // namespace narrowcast::runtime
