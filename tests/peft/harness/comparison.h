#pragma once

// Holds an engine, on any back end, to the recorded answers of transformers and PEFT.

#include <functional>

#include "runtime/engine/engine.h"
#include "tests/peft/harness/answers.h"

namespace troupe::test {

// Every model in tests/data/answers.
std::vector<std::string> reference_models();

// TROUPE_TEST_DEVICE, or else "cpu".
std::string test_device();

struct ComparisonSetup {
  std::string model;
  std::vector<std::string> adapters;  // kBase among them; empty: all of the model's
  EngineOptions options = {.device = test_device(),
                           .threads = 1,
                           .pool_bytes = 32 << 20,
                           .max_context = 128,
                           .step_tokens = 512,
                           .max_running = 64};
  BackendFactory make_backend;  // overrides options.device
  // Overrides both.
  std::function<std::unique_ptr<Engine>(const Architecture&, const Weights&, const EngineOptions&)>
      make_engine;
  std::optional<Architecture> architecture;                     // in place of the one in the model's folder
  std::map<std::string, std::filesystem::path> other_adapters;  // for serve(), which have no recorded answers
  int copies = 1;  // of each adapter, which the engine takes for different ones
};

struct Reply {
  std::vector<ScoredToken> tokens;
  int cached_tokens = 0;
  std::optional<Error> error;
  std::vector<float> values;
};

struct Verdict {
  std::string differences;                   // a line for each; empty if all is as PEFT has it
  int logprobs = 0;                          // how many were compared
  double worst = 0;                          // the largest error, in tolerances
  std::map<std::string, int> cached_tokens;  // by adapter
};

class Comparison {
 public:
  explicit Comparison(const ComparisonSetup& setup);

  // Asks every question of every adapter at once. A second call finds the first one's prefixes cached.
  Verdict run(bool score_prompts = true);

  // The same, several times over, with drafts that are partly right. Some must be accepted, and some not.
  Verdict run_with_drafts();

  // Submits the requests together, and steps until all have ended. Their adapters go by name.
  std::vector<Reply> serve(std::vector<EngineRequest> requests);

  const std::map<std::string, Expected>& answers() const { return answers_; }
  Engine& engine() { return *engine_; }

 private:
  std::map<std::string, Expected> answers_;
  int copies_;
  bool drafts_ = false;
  std::unique_ptr<Engine> engine_;
  std::map<std::string, std::shared_ptr<const Pack>> packs_;
  RequestId next_id_ = 1;
};

}  // namespace troupe::test
