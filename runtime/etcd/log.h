#pragma once

// The catalogue as etcd holds it: a snapshot, and a log of the changes since. A head's database is a copy.
// Each call blocks. Those that write are fenced: they change nothing unless `term` still lasts.

#include <filesystem>

#include "runtime/etcd/state.h"
#include "runtime/store/layout.h"

namespace troupe::etcd {

// A copy records how far it has come in its table `replica`.
Tip read_tip(Database& copy);
void write_tip(Database& copy, const Tip& tip);

// False if the term is over, or the log does not end at `before`.
bool append_to_log(Client& etcd, const Term& term, const Tip& before, const std::string& changes);

// Replaces the snapshot `last`, and drops the log's entries up to it. Later ones stay, so that a head that is
// a little behind needs no snapshot. The first snapshot sets the tip too.
void write_snapshot(Client& etcd, const Term& term, const StoreLayout& store, const Snapshot& last,
                    const std::string& name);

// Throws a conflict unless the copy is empty, since etcd's catalogue is about to replace it.
void require_blank(Database& copy);

// Brings a copy up to etcd's tip, and returns the contents that got a version on the way. Throws a conflict
// if the copy holds changes that etcd lacks.
std::vector<std::string> catch_up(Client& etcd, Database& copy, const std::filesystem::path& scratch);

}  // namespace troupe::etcd
