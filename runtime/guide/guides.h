#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/guide/processes.h"
#include "runtime/policy/share.h"
#include "runtime/request/guide.h"

namespace troupe {

struct GuideOptions {
  std::vector<std::string> command;  // that leads to serve_grammars()
  // The most that the slow grammars, or one tenant's quick ones, may take at once. The pool has one more.
  int threads = 1;
  // For the work on one mask, which for the first includes compiling.
  std::chrono::milliseconds time_limit{10'000};
  size_t memory_bytes = size_t{2} << 30;  // of all processes
  size_t idle_processes = 128;
};

// Runs each grammar of each tenant in a process of its own, so that none can hang or crash a worker. Tenants
// take short turns, between which their processes are paused. A process that no answer uses is kept for the
// next.
class Guides {
 public:
  explicit Guides(GuideOptions options);
  ~Guides();

  // These don't block. `packed` is as in runtime/request/vocabulary.h.
  std::shared_ptr<VocabularyProcess> add_vocabulary(std::string packed) const;
  // It takes nothing until it is first advanced, and it may outlive this.
  std::shared_ptr<Guide> guide(std::shared_ptr<VocabularyProcess> vocabulary, std::string grammar,
                               Share share) const;

  class Pool;

 private:
  std::shared_ptr<Pool> pool_;
};

}  // namespace troupe
