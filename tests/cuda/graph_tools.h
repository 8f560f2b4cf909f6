#pragma once

// What the tests of CUDA graphs share.

#include <cstdlib>
#include <optional>
#include <vector>

#include "tests/kernels/rig.h"

namespace troupe::kernels::conformance {

// How many graphs this process has launched. The test program defines it, and only the emulator can tell.
std::optional<int> graph_launches();

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ~ScopedVariable() { unsetenv(name_); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  const char* name_;
};

// Steps of three tokens, each for other adapters than the last.
inline std::vector<float> decode_in_turns(Rig& rig, const std::vector<Sequence>& sequences) {
  for (const Sequence& sequence : sequences) rig.rewind(sequence);
  std::vector<float> logprobs;
  for (size_t step = 0; step < 6; ++step) {
    for (size_t i = 0; i < 3; ++i) {
      const Sequence& sequence = sequences[(step + i) % sequences.size()];
      rig.add_slice(sequence, {sequence.tokens[step]});
      // The fourth step's history outgrows its buffer.
      std::vector<TokenAdjustment> history(step == 3 && i == 0 ? 40000 : 0);
      for (size_t id = 0; id < history.size(); ++id) history[id].token = static_cast<TokenId>(id);
      rig.add_sample({.sampling = {.temperature = 0}}, history);
    }
    for (const SampleResult& result : rig.run()) logprobs.push_back(result.chosen.logprob);
  }
  return logprobs;
}

}  // namespace troupe::kernels::conformance
