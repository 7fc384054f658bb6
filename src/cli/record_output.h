// Tuning results as the commands show them.
#pragma once

#include "cli/output.h"
#include "tuning/record.h"

namespace narrowcast::cli {

Json json_of(const tuning::Record& record);

// "12.3 us"; "-" for no time.
std::string time_text(const std::optional<double>& seconds);

}  // namespace narrowcast::cli
