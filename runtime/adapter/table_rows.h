#pragma once

#include <span>
#include <vector>

#include "runtime/adapter/changes.h"
#include "runtime/model/weights.h"

namespace troupe {

// The rows in which an adapter's embedding or head differs from the base's.
struct ReplacedRows {
  std::vector<int32_t> ids;  // ascending
  std::vector<kernels::Bf16> values;

  bool operator==(const ReplacedRows&) const = default;
};

ReplacedRows find_replaced_rows(const ModuleChange& change, const Module& module, const Weights& weights);

// As Weights::read_rows, with the replaced rows in their places, even past the base's end.
void read_with_replaced(const Weights& weights, const Module& module, const ReplacedRows& replaced,
                        int first_row, std::span<kernels::Bf16> out);

}  // namespace troupe
