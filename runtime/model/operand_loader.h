#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/backend.h"
#include "runtime/model/sharding.h"
#include "runtime/model/weights.h"

namespace troupe {

// Brings a shard's part of modules onto the device, as the kernels' operands.
class OperandLoader {
 public:
  OperandLoader(const Architecture& model, const Sharding& sharding, const Weights& weights,
                kernels::Backend& backend)
      : model_(model), sharding_(sharding), slices_(sharding.sites), weights_(weights), backend_(backend) {}

  kernels::Norm norm(int site);
  std::optional<kernels::Norm> norm_if_any(std::optional<int> site);
  // One that no adapter changes.
  kernels::Norm fixed_norm(const std::vector<float>& weight);
  // Fuses the modules, which share their input, into one matrix.
  kernels::Linear linear(const std::vector<int>& sites);
  kernels::Embedding table(int site, float scale);
  std::vector<float> parameter(int index) const { return weights_.read_parameter(model_.parameters[index]); }

  kernels::Attention attention(const AttentionSites& sites);
  kernels::Recurrence recurrence(const RecurrenceSites& sites, int layer);
  kernels::Experts experts(const ExpertSites& sites);

 private:
  struct SourceRow {
    const Module* module;  // null for a row of zeros
    int row;
    int expert;
  };

  std::shared_ptr<const kernels::Matrix> matrix(std::span<const SourceRow> rows, const ModuleSlice& slice);
  std::shared_ptr<const kernels::Matrix> packed_matrix(std::span<const SourceRow> rows, int site,
                                                       const MatrixForm& form);
  void order_inputs(int site, kernels::PackedMatrix& matrix) const;
  std::vector<float> own_kv_scales(const AttentionSites& sites) const;
  // This shard's part of a value for each head.
  std::vector<float> own_heads(int parameter_index) const;
  std::optional<kernels::Rope> rope(const std::optional<RopeTable>& table);

  const Architecture& model_;
  const Sharding& sharding_;
  const std::vector<ModuleSlice>& slices_;
  const Weights& weights_;
  kernels::Backend& backend_;
  std::map<std::vector<float>, std::shared_ptr<const kernels::Vector>> frequencies_;
};

}  // namespace troupe
