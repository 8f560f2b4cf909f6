#pragma once

// Drives a back end as an engine would, over a pool whose pages are shuffled and full of NaN.

#include <map>
#include <memory>
#include <vector>

#include "tests/kernels/oracle.h"

namespace troupe::kernels::conformance {

inline constexpr StepLimits kRigLimits{.tokens = 160, .slices = 64, .samples = 160};

class Rig {
 public:
  // The pool has room for `pool_bytes` of packs and KV.
  Rig(const Subject& subject, const PlainModel& model, size_t pool_bytes, int threads = 0,
      StepLimits limits = kRigLimits);

  Backend& backend() { return *backend_; }

  // Adds tokens of a sequence to the plan, from where it left off. Its adapter is loaded on first use.
  void add_slice(const Sequence& sequence, const std::vector<TokenId>& tokens);
  // Adds a sample for one of the tokens just added, counted from the last. The row's place is filled in.
  void add_sample(SampleRow row, const std::vector<TokenAdjustment>& history = {}, int from_end = 0);
  // Submits the plan, and starts a new one.
  void submit();
  std::vector<SampleResult> run();
  // The sequence starts again, on the same pages.
  void rewind(const Sequence& sequence) { progress_[&sequence].length = 0; }

  // Scores every token of the sequences in steps of the given sizes, which each of them takes in turn, the
  // last repeating. A row is forced to token_to_score() and has all its top log-probabilities.
  std::vector<std::vector<SampleResult>> score(const std::vector<Sequence>& sequences,
                                               const std::vector<int>& sizes);

 private:
  struct Layer {
    Norm norm, post_norm, mlp_norm;
    Linear qkv, out, mlp_in, mlp_out;
    Attention attention;
  };

  struct Resident {
    PackDirectory directory;
    std::vector<PageId> pages;
  };

  struct Progress {
    int length = 0;
    std::vector<PageId> pages;
  };

  std::shared_ptr<const Matrix> load_rows(const std::vector<float>& values, int columns);
  Linear load_linear(const std::vector<int>& sites);
  Norm load_norm(int site);
  Layer load_layer(int index);
  void forward();

  PageId take_page();
  void copy_and_wait(const HostBytes& source, size_t bytes, const std::vector<PageId>& pages);
  const Resident& resident(const PlainAdapter& adapter);

  const PlainModel& model_;
  int step_tokens_;
  std::unique_ptr<Backend> backend_;
  Embedding embedding_, positions_;
  std::vector<Layer> layers_;
  Norm final_norm_;
  Head head_;
  std::unique_ptr<Activations> residual_, normed_, qkv_, mixed_, branch_, inner_, activated_;

  std::vector<PageId> free_pages_;
  std::map<const PlainAdapter*, Resident> residents_;
  std::map<const Sequence*, Progress> progress_;
  StepPlan plan_;
  const PlainAdapter* last_adapter_ = nullptr;  // of the plan's last slice
};

// Walks down from the vocabulary's end, where added tokens and ragged tiles are.
constexpr TokenId token_to_score(int position, int vocab) { return vocab - 1 - position % vocab; }

}  // namespace troupe::kernels::conformance
