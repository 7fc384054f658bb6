// Reading the files that users name.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace narrowcast::train {

// The bytes of a file or pipe. Throws InvalidArgument, starting with `what`, if it cannot be read
// or holds more than `most_bytes`.
std::string read_file(std::string_view what, const std::string& path, uint64_t most_bytes);

}  // namespace narrowcast::train
