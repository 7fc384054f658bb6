// Turning bad input and plug-in statuses into exceptions.
#pragma once

#include <fmt/format.h>

#include <string>
#include <utility>

#include "narrowcast/tensor.h"

namespace narrowcast::runtime {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InvalidArgument(fmt::format(message, std::forward<Args>(args)...));
}

// The reason that a plug-in gave, whether or not it ended the string.
std::string reason_of(const nc_error& error);

[[noreturn]] void raise(nc_status status, std::string_view what, const nc_error& error);

// Calls a function of a plug-in, adding its last argument.
template <class Function, class... Args>
void call(std::string_view what, Function function, Args... args) {
  nc_error error;
  error.message[0] = '\0';
  const nc_status status = function(args..., &error);
  if (status != NC_OK) raise(status, what, error);
}

// "3x4"
std::string shape_text(Sizes shape);
// "1.5 GiB"
std::string bytes_text(double bytes);

// Turns a negative axis into a positive one. `what` starts the message for one out of range.
int checked_axis(std::string_view what, int axis, int rank);

}  // namespace narrowcast::runtime
