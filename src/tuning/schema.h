// Records as rows. Each call is one transaction, and throws DatabaseError for a database that is
// damaged, newer than this release, or another program's.
#pragma once

#include <vector>

#include "tuning/database.h"
#include "tuning/record.h"

namespace narrowcast::tuning {

// Those of one key, or with null all. Within a key, complete ones come first, then newer ones.
std::vector<Record> read_records(Database& database, const Key* key);

// Replaces the record of the same key and setup, unless that one alone is complete.
void write_record(Database& database, const Record& record);

}  // namespace narrowcast::tuning
