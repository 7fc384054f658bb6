#pragma once

#include <string>
#include <vector>

namespace narrowcast::cli {

// The whole command line, given the arguments after the program's name. Returns the exit status.
// `program` is the words that start it afresh, as `tune` does for its workers.
int run(const std::vector<std::string>& arguments,
        const std::vector<std::string>& program = {"/proc/self/exe"});

}  // namespace narrowcast::cli
