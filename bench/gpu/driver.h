#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/engine/engine.h"

namespace troupe::bench {

// An adapter of random weights on all projections. Those of one rank have the same weights, so that a few
// packs serve for hundreds. The engine can't tell, and gives each its own pages.
struct Adapter {
  int rank = 0;  // 0: the base model
  int number = 0;
};

inline constexpr kernels::Sampling kGreedy{.temperature = 0};

struct Answer {
  Adapter adapter;
  std::vector<TokenId> prompt;
  std::vector<ScoredToken> scored;
  bool ended = false;
};

// An engine on random weights, and its requests.
class Driver {
 public:
  Driver(const Architecture& model, const std::string& device, size_t pool_bytes);

  const Engine& engine() const { return engine_; }
  size_t pack_bytes(int rank) { return rank == 0 ? 0 : pack(rank)->tiles.size(); }

  // On a random prompt. The result grows with each step, and is valid until clear().
  const Answer& start(Adapter adapter, int prompt_tokens, int new_tokens,
                      kernels::Sampling sampling = kGreedy);
  // Returns the seconds that it took.
  double step();
  double run_until_ended();
  // Cancels what runs, and waits for the device.
  void clear();

  // The largest difference between this engine's log-probabilities and those of another's answer.
  double largest_error(const Answer& answer);

 private:
  const std::shared_ptr<const Pack>& pack(int rank);
  const Answer& submit(Adapter adapter, EngineRequest request);

  const Architecture& model_;
  Engine engine_;
  std::map<int, std::shared_ptr<const Pack>> packs_;
  std::map<RequestId, Answer> answers_;
  RequestId next_id_ = 1;
};

}  // namespace troupe::bench
