#pragma once

// These fuzzers link this in place of the client library, so the real routes run with no cluster.

#include <deque>
#include <set>

#include "cluster/http/transport/exchange.h"
#include "troupe/client.h"

namespace troupe::client {

// A cluster that answers anything, and the loop on which the front runs.
class Connection final : public http::Loop {
 public:
  static constexpr const char* kFailureMessage = "the stand-in was told to fail";

  struct Script {
    std::string answer;     // cut into the tokens of every generation
    int fail_at = 0;        // the number of the message that is a failure instead; 0: none
    bool replaced = false;  // the second prompt meets another version of the adapter
  };

  void post(http::Task task) override { tasks.push_back(std::move(task)); }
  void offload(const Share&, size_t, http::Task task) override { post(std::move(task)); }

  Script script;
  std::deque<http::Task> tasks;
  int messages = 0;
  uint64_t generations = 0;
  std::set<uint64_t> running;
};

}  // namespace troupe::client
