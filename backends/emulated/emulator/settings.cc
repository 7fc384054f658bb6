#include "emulator/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <sstream>

namespace narrowcast::emulator {
namespace {

constexpr int kMostDevices = 64;

std::vector<std::string> items_of(const char* list) {
  std::vector<std::string> items;
  std::istringstream text(list != nullptr ? list : "");
  for (std::string item; std::getline(text, item, ',');) items.push_back(item);
  return items;
}

// -1 if it is none.
int number_in(const std::string& text) {
  int number = -1;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, number).ptr == end ? number : -1;
}

Settings read_settings() {
  Settings result;
  int count = 2;
  for (const std::string& item : items_of(std::getenv("NARROWCAST_EMULATED"))) {
    const std::string key = item.substr(0, item.find('='));
    const std::string value = item.substr(std::min(key.size() + 1, item.size()));
    const int number = number_in(value);
    if (key == "devices" && number >= 0 && number <= kMostDevices) {
      count = number;
    } else if (key == "lanes" && (number == 32 || number == 64)) {
      result.lanes = number;
    } else if (key == "order" && (value == "forward" || value == "reverse")) {
      result.is_reversed = value == "reverse";
    } else if (key == "architecture" && !value.empty()) {
      result.architecture = value;
    } else {
      result.problem = "NARROWCAST_EMULATED holds '" + item.substr(0, 40) +
                       "'; it takes devices=0 to 64, lanes=32 or 64, order=forward or reverse, "
                       "and architecture=NAME, between commas";
    }
  }
  const char* mask = std::getenv("NARROWCAST_EMULATED_VISIBLE_DEVICES");
  for (int device = 0; mask == nullptr && device < count; ++device)
    result.devices.push_back(device);
  // As in CUDA, the first entry that names no device ends the list.
  for (const std::string& item : items_of(mask)) {
    const int device = number_in(item);
    if (device < 0 || device >= count || std::ranges::count(result.devices, device) > 0) break;
    result.devices.push_back(device);
  }
  return result;
}

}  // namespace

const Settings& settings() {
  static const auto* const all = new Settings(read_settings());
  return *all;
}

}  // namespace narrowcast::emulator
