#pragma once

#include <span>
#include <vector>

#include "runtime/adapter/changes.h"
#include "runtime/model/weights.h"

namespace troupe {

// The rows in which an adapter's embedding or head differs from the base's. Their values stay in the content.
class ReplacedRows {
 public:
  ReplacedRows(const ModuleChange& change, const Module& module, const Weights& weights);

  const std::vector<int32_t>& ids() const { return ids_; }  // ascending
  bool operator==(const ReplacedRows& other) const;

  // As Weights::read_rows, with the replaced rows in their places, even past the base's end.
  void read_table(int first_row, std::span<kernels::Bf16> out) const;

  // As a SiteChange's `rows`.
  size_t tile_count() const;
  void write_tiles(std::span<std::byte> zeros) const;

 private:
  struct Source {
    const TensorView* tensor;
    size_t row;
  };

  void read(size_t index, std::span<kernels::Bf16> out) const;

  const Module& module_;
  const Weights& weights_;
  std::vector<int32_t> ids_;
  std::vector<Source> sources_;  // of each id
};

}  // namespace troupe
