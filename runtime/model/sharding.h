#pragma once

// Which part of each module a shard holds. A shard is a narrower model with the same sites.
//
// Projections into the heads and the MLP are split by outputs, and those out of them by inputs, whose partial
// sums the group adds. The embedding and the head are split by hidden columns, so a vocabulary, the base's or
// an adapter's, is never divided. Each expert is split as an MLP is. Norms, routers and other narrow layers
// are whole on every shard, and so is a KV head that several need.

#include <vector>

#include "runtime/model/architecture.h"

namespace troupe {

struct Range {
  int first = 0;
  int count = 0;
};

struct ModuleSlice {
  std::vector<Range> rows;  // in the kernels' order, after Module::row_order; those past its end are zeros
  Range columns;
  bool adds_bias = true;  // where the group adds partial sums, only the leader does
  bool zero = false;      // there are too few columns for all shards, so this one holds zeros

  int row_count() const;
};

struct Sharding {
  kernels::Shard shard;
  kernels::ModelShape shape;
  std::vector<ModuleSlice> sites;
};

// Refuses a count of shards that the model can't take, and names those that it can.
Sharding shard_model(const Architecture& model, kernels::Shard shard);

// How a shard holds the matrix that fuses some sites.
struct MatrixForm {
  kernels::Packing packing;  // none, unless all of them are packed alike
  bool reordered = false;
  // The inputs with their padding, at most. A shard has only a part of each reordered group, and pads that.
  int most_inputs = 0;
};
MatrixForm matrix_form(const Architecture& model, const Sharding& sharding, const std::vector<int>& sites);

}  // namespace troupe
