// The file of tuning results, which many processes share.
#pragma once

#include <string>
#include <vector>

#include "tuning/record.h"

namespace narrowcast::tuning {

// These two never fail. They set a damaged store aside, and warn once of one that is of no use.
std::vector<Record> recall(const std::string& path, const Key& key);
void remember(const std::string& path, const Record& record);

// None if there is no store yet. Throws Error, and moves nothing, if it cannot be read.
std::vector<Record> all_records(const std::string& path);

}  // namespace narrowcast::tuning
