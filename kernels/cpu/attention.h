#pragma once

#include <vector>

#include "kernels/cpu/operands.h"

namespace troupe::kernels::cpu {

// Runs the attention layers of one step.
class AttentionRunner {
 public:
  AttentionRunner(const Step& step, const ModelShape& shape);

  void run(const Attention& attention, Rows qkv, Rows out);

 private:
  // For each token, the cosines and then the sines of its angles.
  struct Rotations {
    Rope rope;
    std::vector<float> values;
  };

  // Up to kMaxQueries of a slice's (token, query head) pairs that share a KV head.
  struct Task {
    const SequenceSlice* slice;
    int kv_head;
    int first_query;
  };

  const float* rotations(const Rope& rope);
  Bf16* block_in_first_page(int layer, int kv_head) const;
  void write_keys_and_values(const Attention& attention, Rows qkv);
  void attend(const Attention& attention, const Task& task, Rows qkv, Rows out) const;

  const Step& step_;
  const ModelShape& shape_;
  std::vector<Task> tasks_;
  size_t work_ = 0;
  std::vector<Rotations> rotations_;  // layers mostly share theirs
};

}  // namespace troupe::kernels::cpu
