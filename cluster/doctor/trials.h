#pragma once

// What may crash or hang, such as a driver, is tried in a process of its own.

#include <string>

namespace troupe::doctor {

struct Outcome {
  bool passed = false;
  std::string text;  // the result, or the cause
};

// Kind     Subject         Tries to
// gpus                     count the GPUs
// kernels  a device        get the CPU's answers
// shards   some devices    get them from a tensor-parallel group
// follower a device        be a shard of that group, whose invitation it reads from stdin
// nccl     a GPU           form a group of one
// ucx      a local host    move bytes
Outcome run_trial(const std::string& kind, const std::string& subject = {});

// The trial's own process. Returns its exit status.
int perform_trial(const std::string& kind, const std::string& subject);

}  // namespace troupe::doctor
