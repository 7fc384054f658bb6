// What NARROWCAST_EMULATED and NARROWCAST_EMULATED_VISIBLE_DEVICES ask for.
#pragma once

#include <string>
#include <vector>

namespace narrowcast::emulator {

struct Settings {
  std::vector<int> devices;  // the visible ones, by their numbers on the whole host
  int lanes = 32;
  bool is_reversed = false;
  std::string architecture = "emulated";
  std::string problem;  // empty unless the variables are wrong
};

// Read once.
const Settings& settings();

}  // namespace narrowcast::emulator
