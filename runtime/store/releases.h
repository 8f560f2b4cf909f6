// Which versions a name has, and which of them answer: the SQL behind Store's calls of the same names.
//
// A name's history is a stack of the versions that have answered alone. A rollback pops it.
#pragma once

#include "runtime/store/database.h"
#include "runtime/store/store.h"

namespace troupe::releases {

// Both are empty for an unknown name.
std::vector<StoredVersion> live(Database& database, const std::string& name);
std::vector<StoredVersion> kept(Database& database, const std::string& name);
// Throws not_found.
std::vector<StoredVersion> must_have(Database& database, const std::string& name);
StoredVersion version_of(Database& database, const std::string& name, int64_t version);
std::vector<StoredVersion> list(Database& database, const std::string& after, size_t limit,
                                const NameFilter& filter);

// These two return the version's number.
int64_t add(Database& database, const NewVersion& version);
int64_t roll_back(Database& database, const std::string& name, int64_t version);
void set_traffic(Database& database, const std::string& name, const Traffic& weights);
void remove(Database& database, const std::string& name);

}  // namespace troupe::releases
