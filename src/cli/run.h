#pragma once

#include <string>
#include <vector>

namespace narrowcast::cli {

// The whole command line, given the arguments after the program's name. Returns the exit status.
int run(const std::vector<std::string>& arguments);

}  // namespace narrowcast::cli
