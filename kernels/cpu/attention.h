#pragma once

#include <vector>

#include "kernels/cpu/operands.h"

namespace troupe::kernels::cpu {

// Runs the attention layers of one step.
class AttentionRunner {
 public:
  AttentionRunner(const Step& step, const ModelShape& shape, KvType kv_type, Scratch& scratch);

  void run(const Attention& attention, Rows projected, Rows out);

 private:
  // For each token, the cosines and then the sines of its angles.
  struct Rotations {
    Rope rope;
    std::vector<float> values;
  };

  // Up to kMaxQueries of a slice's (token, query head) pairs that share a KV head.
  struct Group {
    const SequenceSlice* slice;
    int kv_head;
    int first_query;
    int queries;
  };

  // A slice with only one group for each KV head would leave threads idle. So such a group is split, with a
  // task for each span of keys.
  struct SplitGroup {
    Group group;
    int spans;
    size_t first_row;  // in gathered_, which has the queries' rows for one span after another
  };

  struct SpanTask {
    int split_group;
    int span;
  };

  // A slice's tokens that lie in one page.
  struct PageRun {
    int first_token;
    int tokens;
  };

  void plan_slice(const SequenceSlice& slice);
  const float* rotations(const Rope& rope);
  std::byte* block(const Attention& attention, const SequenceSlice& slice, int index, int kv_head) const;
  // What the cache's keys, or its values, are to be multiplied by.
  float kv_scale(const Attention& attention, int kv_head, bool values) const;
  void store(const Attention& attention, const StepToken& token, int kv_head, float* key,
             const float* value) const;
  void write_keys_and_values(const Attention& attention, Rows qkv);

  int token_of(const Group& group, int query) const;
  int head_index(const Group& group, int query) const;
  float* head_of(const Group& group, int query, Rows rows) const;
  Operands scaled_queries(const Attention& attention, const Group& group, Rows qkv) const;
  // Returns false, and writes nothing, if no query sees a key of the span.
  bool attend_span(const Attention& attention, const Group& group, Operands queries, int span,
                   Rows gathered) const;
  void attend_group(const Attention& attention, const Group& group, Rows qkv, Rows out) const;
  void attend_split(const Attention& attention, const SpanTask& task, Rows qkv) const;
  void merge_split(const Attention& attention, const SplitGroup& split, Rows out) const;
  void merge(Rows later, Rows earlier) const;
  void write_results(const Attention& attention, const Group& group, Rows gathered, Rows out) const;
  Rows rows_for(const SplitGroup& split, int span) const;

  const Step& step_;
  const ModelShape& shape_;
  KvType kv_type_;
  int sharing_;  // query heads for each KV head
  std::vector<PageRun> page_runs_;
  std::vector<Group> whole_groups_;
  std::vector<SplitGroup> split_groups_;
  std::vector<SpanTask> span_tasks_;
  size_t split_rows_ = 0;
  float* gathered_ = nullptr;
  size_t work_ = 0;
  std::vector<Rotations> rotations_;  // layers mostly share theirs
};

}  // namespace troupe::kernels::cpu
