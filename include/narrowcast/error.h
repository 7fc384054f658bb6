#pragma once

#include <stdexcept>

#define NARROWCAST_API __attribute__((visibility("default")))

namespace narrowcast {

/// A failure of a device, a kernel or the system. The library throws; it never ends the process.
class NARROWCAST_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Bad input. The message names the value received and the value wanted.
class NARROWCAST_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

class NARROWCAST_API OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace narrowcast
