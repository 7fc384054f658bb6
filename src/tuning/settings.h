// The settings as the tuner reads them, and its lines on standard error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "narrowcast/tuning.h"

namespace narrowcast::tuning {

// Throws InvalidArgument, naming the variable, if one holds a bad value.
Settings settings_from_environment();
// Changes with every configure().
uint64_t settings_generation();

// Cheap enough for every call. False until the settings have been read.
bool is_recording();

// This host's file, or nothing if neither the settings nor the environment give it a place.
std::string store_path(const Settings& settings);

// Prints only if the settings ask for a log.
void log(const Settings& settings, std::string_view message);
// Prints once per topic and process.
void warn_once(const std::string& topic, std::string_view message);

}  // namespace narrowcast::tuning
