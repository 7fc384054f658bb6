// A store's contents as versioned JSON.
#pragma once

#include "cli/output.h"
#include "tuning/contents.h"

namespace narrowcast::cli {

Json json_of(const tuning::ExactProblem& problem);
Json exported(const tuning::Contents& contents);

// Throws InvalidArgument, naming the file and the field, unless all of it is valid.
tuning::Contents import_file(const std::string& path);

}  // namespace narrowcast::cli
