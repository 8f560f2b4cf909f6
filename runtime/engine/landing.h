#pragma once

#include "kernels/direct_pages.h"
#include "runtime/engine/engine_thread.h"

namespace troupe {

// Pages of an engine's pool that a transfer fills with an adapter's tiles. They stay pinned while it lives,
// and are freed at its end unless confirm() has passed. It blocks, so it belongs on the transfer's thread.
class Landing {
 public:
  Landing(std::shared_ptr<EngineThread> engine, std::string content, size_t bytes);
  ~Landing();
  Landing(const Landing&) = delete;
  Landing& operator=(const Landing&) = delete;

  // Where the tiles go, in order. None if the engine has lent no pages, or is too busy to say.
  kernels::DirectPages::Runs runs() const { return runs_; }
  kernels::DirectPages& pool() const { return engine_->device().backend().direct_pages(); }

  // Lets requests use the adapter. Throws Error(unavailable) unless the runs have this checksum.
  void confirm(uint64_t checksum, kernels::PackDirectory directory, std::vector<TokenId> invocation);

 private:
  std::shared_ptr<EngineThread> engine_;
  std::string content_;
  std::vector<std::span<std::byte>> runs_;
};

}  // namespace troupe
