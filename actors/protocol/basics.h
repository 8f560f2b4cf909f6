#pragma once

// What the messages of several actors share.

#include <algorithm>

#include "troupe/client.h"

namespace troupe::wire {

using client::Done;
using client::Failure;
using client::NodeState;
using client::StatusQuery;
using client::TokenId;

// The head's name as a peer. Another node's is new with each start. With etcd, it names a second peer within
// the process that leads.
inline const std::string kHead = "<head>";
// What a client calls the front that it reached.
inline const std::string kAnyFront = "<front>";

// A list of adapters is cut at this size, which is half of what a message may have.
inline constexpr size_t kMaxListBytes = 16 << 20;

// A generous guess at its size in a message.
inline size_t bytes_in_list(const client::Adapter& adapter) {
  return 400 + adapter.name.size() + adapter.source.size() + adapter.note.size();
}

// Whether the answer to this query names that content.
inline bool lists(const StatusQuery& query, const std::string& content) {
  if (!query.adapters) return false;
  return query.fingerprints.empty() || std::ranges::count(query.fingerprints, content) > 0;
}

struct Contents {
  std::vector<std::string> hashes;
};

// What a front must know to serve an adapter. With no fingerprint: the base model.
struct Version {
  client::Adapter adapter;
  int vocab = 0;
  std::string text;  // the hash of its text files; empty if it has none
};

// The versions of one name that take its requests, oldest first.
struct Versions {
  std::vector<Version> versions;
};

// The live versions of several names.
struct Releases {
  std::vector<Versions> names;
};

struct Files {
  std::vector<client::File> files;
};

}  // namespace troupe::wire
