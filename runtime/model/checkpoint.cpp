#include "runtime/common/error.h"
#include "runtime/model/packed_tensor.h"

namespace troupe {
namespace {

class Checkpoint : public Weights {
 public:
  Checkpoint(const std::filesystem::path& folder, const Architecture& model)
      : files_(folder, body_of(model), [&](std::string_view key) { return model.is_unused(key); }) {
    for (const Module& module : model.modules) {
      if (module.experts > 0) continue;
      if (module.kind == ModuleKind::norm) {
        vectors_[module.path] = files_.claim(module.path + ".weight", {module.rows}).floats();
      } else if (module.kind == ModuleKind::head && model.tied_head) {
        tie(module, weights_.at(model.modules[model.embedding].path));
      } else {
        claim_matrix(module, model);
      }
      if (module.has_bias) biases_[module.path] = files_.claim(module.path + ".bias", {module.rows}).floats();
    }
    for (const LayerSites& layer : model.layers) {
      if (layer.experts) claim_experts(*layer.experts, model);
    }
    for (const Parameter& parameter : model.parameters)
      vectors_[parameter.key] = files_.claim(parameter.key, parameter.shape).floats();
    if (const std::optional<std::string> key = files_.first_unclaimed()) {
      refuse("{} holds tensor {}, which the {} model in its config.json lacks", files_.folder(), *key,
             model.family);
    }
  }

  std::vector<float> read_norm(const Module& module) const override { return vectors_.at(module.path); }
  std::vector<float> read_bias(const Module& module) const override { return biases_.at(module.path); }
  std::vector<float> read_parameter(const Parameter& parameter) const override {
    return vectors_.at(parameter.key);
  }

 private:
  static std::string body_of(const Architecture& model) {
    const std::string& embedding = model.modules[model.embedding].path;
    return embedding.substr(0, embedding.find('.') + 1);
  }

  void claim_matrix(const Module& module, const Architecture& model) {
    if (model.stored_packed) {
      if (std::optional<PackedTensor> packed = PackedTensor::claim(files_, module, model.packing)) {
        packed_.emplace(module.path, std::move(*packed));
        return;
      }
    }
    const bool old = !module.old_path.empty() && files_.has(module.old_path + ".weight");
    weights_[module.path] =
        claim_stack((old ? module.old_path : module.path) + ".weight", module, module.rows);
    if (model.stored_packed && module.packing != kernels::Packing::none) {
      refuse("{}: tensor {}.weight is not quantised, but quantization_config doesn't list it as left out",
             files_.folder(), module.path);
    }
  }

  // One tensor with the module's matrices, each of `rows`.
  MatrixStack claim_stack(const std::string& key, const Module& module, int rows) {
    std::vector<int64_t> shape = {rows, module.columns};
    MatrixStack stack{.row_step = static_cast<size_t>(module.columns)};
    if (module.transposed) {
      std::swap(shape[0], shape[1]);
      stack = {.row_step = 1, .column_step = static_cast<size_t>(rows)};
    }
    if (module.experts > 0) {
      shape.insert(shape.begin(), module.experts);
      stack.expert_step = size_t{1} * rows * module.columns;
    }
    stack.tensors = {files_.claim(key, shape)};
    return stack;
  }

  void claim_experts(const ExpertSites& sites, const Architecture& model) {
    const Module& gate = model.modules[sites.gate];
    const Module& up = model.modules[sites.up];
    const Module& down = model.modules[sites.down];
    if (!gate.has_bias && files_.has(sites.path + ".0.gate_proj.weight")) {
      for (const Module* module : {&gate, &up, &down}) claim_one_by_one(*module, sites.path);
      return;
    }
    const bool old = !sites.old_down.empty() && files_.has(sites.old_down);
    const std::string fused_key = old ? sites.old_gate_and_up : sites.path + ".gate_up_proj";
    const MatrixStack fused = claim_stack(fused_key, gate, 2 * gate.rows);
    weights_[gate.path] = fused.half(false, gate.rows, sites.interleaved);
    weights_[up.path] = fused.half(true, gate.rows, sites.interleaved);
    weights_[down.path] = claim_stack(old ? sites.old_down : down.path, down, down.rows);
    if (!gate.has_bias) return;

    // Experts with biases are always interleaved.
    const std::vector<float> both = files_.claim(fused_key + "_bias", {gate.experts, 2 * gate.rows}).floats();
    for (size_t i = 0; i < both.size(); ++i) biases_[(i % 2 == 0 ? gate : up).path].push_back(both[i]);
    biases_[down.path] = files_.claim(down.path + "_bias", {down.experts, down.rows}).floats();
  }

  void claim_one_by_one(const Module& module, const std::string& holder) {
    MatrixStack& stack = weights_[module.path] = {.row_step = static_cast<size_t>(module.columns)};
    for (int expert = 0; expert < module.experts; ++expert) {
      stack.tensors.push_back(
          files_.claim(fmt::format("{}.{}{}.weight", holder, expert, module.path.substr(holder.size())),
                       {module.rows, module.columns}));
    }
  }

  void tie(const Module& head, const MatrixStack& table) {
    const TensorView& embedding = table.tensors.front();
    const std::string key = head.path + ".weight";
    if (files_.has(key)) {
      if (files_.claim(key).bytes != embedding.bytes) {
        refuse(
            "{}: config.json ties {} to the embedding, but the two differ; set tie_word_embeddings to false",
            files_.folder(), key);
      }
      files_.count_read(embedding.bytes.size());
    }
    weights_[head.path] = table;
  }

  kernels::Packing stored_packing(const Module& module) const override {
    const auto found = packed_.find(module.path);
    return found == packed_.end() ? kernels::Packing::none : found->second.packing();
  }

  void read_stored(const Module& module, const Block& block, std::span<kernels::Bf16> out) const override {
    weights_.at(module.path).read(block, out);
    files_.count_read(out.size_bytes());
  }

  void read_stored_packed(const Module& module, const Block& block, std::span<uint8_t> codes,
                          std::span<float> scales) const override {
    packed_.at(module.path).read(block, codes, scales);
    files_.count_read(codes.size());
  }

  TensorFiles files_;
  // By module.
  std::map<std::string, MatrixStack> weights_;
  std::map<std::string, std::vector<float>> vectors_;  // norms and parameters
  std::map<std::string, std::vector<float>> biases_;
  std::map<std::string, PackedTensor> packed_;
};

}  // namespace

std::unique_ptr<Weights> open_checkpoint(const std::filesystem::path& folder,
                                         const Architecture& architecture) {
  return std::make_unique<Checkpoint>(folder, architecture);
}

}  // namespace troupe
