#include <algorithm>

#include "runtime/common/error.h"
#include "runtime/model/kv_scales.h"
#include "runtime/model/packed_layouts.h"
#include "runtime/model/weights.h"

namespace troupe {
namespace {

// As MatrixStack, for quantised matrices. The steps count rows.
struct PackedStack {
  std::vector<PackedTensor> tensors;
  size_t first = 0;
  size_t row_step = 1;
  size_t expert_step = 0;

  const PackedTensor& of(int expert) const { return tensors[tensors.size() == 1 ? 0 : expert]; }
};

class Checkpoint : public Weights {
 public:
  Checkpoint(const std::filesystem::path& folder, const Architecture& model)
      : files_(folder, body_of(model), [&](std::string_view key) { return model.is_unused(key); }) {
    for (const Module& module : model.modules) {
      if (module.experts > 0) continue;
      if (module.kind == ModuleKind::norm) {
        vectors_[module.path] = files_.claim(module.path + ".weight", {module.rows}).floats();
      } else if (module.kind == ModuleKind::head && model.tied_head) {
        tie(module, model.modules[model.embedding]);
      } else {
        claim_matrix(module, model);
      }
      if (module.has_bias) biases_[module.path] = files_.claim(module.path + ".bias", {module.rows}).floats();
    }
    for (const LayerSites& layer : model.layers) {
      if (layer.experts) claim_experts(*layer.experts, model);
      kv_scales_.push_back(layer.attention ? claim_cache_scales(*layer.attention, model)
                                           : std::vector<float>());
    }
    for (const Parameter& parameter : model.parameters)
      vectors_[parameter.key] = files_.claim(parameter.key, parameter.shape).floats();
    if (const std::optional<std::string> key = files_.first_unclaimed()) refuse_unused(*key, model);
  }

  std::vector<float> read_norm(const Module& module) const override { return vectors_.at(module.path); }
  std::vector<float> read_bias(const Module& module) const override { return biases_.at(module.path); }
  std::vector<float> read_parameter(const Parameter& parameter) const override {
    return vectors_.at(parameter.key);
  }
  std::vector<float> read_kv_scales(int layer) const override { return kv_scales_[layer]; }

  bool holds_packed(const Module& module) const override { return packed_.contains(module.path); }
  std::span<const int32_t> input_groups(const Module& module, int expert) const override {
    if (!holds_packed(module)) return {};
    return packed_.at(module.path).of(expert).input_groups;
  }

 private:
  static std::string body_of(const Architecture& model) {
    const std::string& embedding = model.modules[model.embedding].path;
    return embedding.substr(0, embedding.find('.') + 1);
  }

  [[noreturn]] void refuse_unused(const std::string& key, const Architecture& model) const {
    refuse("{} holds tensor {}, which the {} model in its config.json lacks", files_.folder(), key,
           model.family);
  }

  bool is_packed(const std::string& key, const Architecture& model) const {
    return model.stored_packed && is_stored_packed(files_, key);
  }

  PackedTensor claim_codes(const std::string& key, const Module& module, const Architecture& model, int rows,
                           int count = 0) {
    PackedTensor tensor = claim_packed(files_, {key, rows, module.columns, count, module.transposed},
                                       model.quantisation, module.format);
    // Old GPTQ files give every module a bias, if only of zeros.
    const std::string bias = key.substr(0, key.rfind('.')) + ".bias";
    if (!module.has_bias && files_.has_floats(bias) &&
        std::ranges::any_of(files_.claim(bias).floats(), [](float value) { return value != 0; })) {
      refuse_unused(bias, model);
    }
    return tensor;
  }

  void claim_matrix(const Module& module, const Architecture& model) {
    const bool old = !module.old_path.empty() && files_.has(module.old_path + ".weight");
    const std::string key = (old ? module.old_path : module.path) + ".weight";
    if (is_packed(key, model)) {
      packed_[module.path] = {{claim_codes(key, module, model, module.rows)}};
    } else {
      weights_[module.path] = claim_stack(key, module, module.rows);
    }
  }

  std::vector<float> claim_cache_scales(const AttentionSites& sites, const Architecture& model) {
    const std::string& out = model.modules[sites.out].path;
    return claim_kv_scales(files_, out.substr(0, out.rfind('.')),
                           sites.global_heads ? model.shape.global.kv_heads : model.shape.kv_heads);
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
    // Some tools put Gemma 4's experts into a module of their own.
    const size_t name = sites.path.rfind('.');
    for (const std::string& holder : {sites.path, std::string(sites.path).insert(name, ".moe")}) {
      const std::string first_key = holder + ".0.gate_proj.weight";
      if (gate.has_bias || !(files_.has(first_key) || is_packed(first_key, model))) continue;
      for (const Module* module : {&gate, &up, &down}) claim_one_by_one(*module, holder, model);
      return;
    }
    const bool old =
        !sites.old_down.empty() && (files_.has(sites.old_down) || is_packed(sites.old_down, model));
    const std::string fused_key = old ? sites.old_gate_and_up : sites.path + ".gate_up_proj";
    const size_t rows = gate.rows;
    if (is_packed(fused_key, model)) {
      const PackedTensor fused = claim_codes(fused_key, gate, model, 2 * gate.rows, gate.experts);
      const size_t step = sites.interleaved ? 2 : 1;
      packed_[gate.path] = {{fused}, 0, step, 2 * rows};
      packed_[up.path] = {{fused}, sites.interleaved ? 1 : rows, step, 2 * rows};
      if (up.format != gate.format) refuse("{}: tensor {} is given two formats", files_.folder(), fused_key);
    } else {
      const MatrixStack fused = claim_stack(fused_key, gate, 2 * gate.rows);
      weights_[gate.path] = fused.half(false, gate.rows, sites.interleaved);
      weights_[up.path] = fused.half(true, gate.rows, sites.interleaved);
    }
    if (const std::string key = old ? sites.old_down : down.path; is_packed(key, model)) {
      packed_[down.path] = {.tensors = {claim_codes(key, down, model, down.rows, down.experts)},
                            .expert_step = static_cast<size_t>(down.rows)};
    } else {
      weights_[down.path] = claim_stack(key, down, down.rows);
    }
    if (!gate.has_bias) return;

    // Experts with biases are always interleaved.
    const std::vector<float> both = files_.claim(fused_key + "_bias", {gate.experts, 2 * gate.rows}).floats();
    for (size_t i = 0; i < both.size(); ++i) biases_[(i % 2 == 0 ? gate : up).path].push_back(both[i]);
    biases_[down.path] = files_.claim(down.path + "_bias", {down.experts, down.rows}).floats();
  }

  void claim_one_by_one(const Module& module, const std::string& holder, const Architecture& model) {
    const auto key_of = [&](int expert) {
      return fmt::format("{}.{}{}.weight", holder, expert, module.path.substr(module.path.rfind('.')));
    };
    const bool packed = is_packed(key_of(0), model);
    if (!packed) weights_[module.path] = {.row_step = static_cast<size_t>(module.columns)};
    for (int expert = 0; expert < module.experts; ++expert) {
      if (packed) {
        packed_[module.path].tensors.push_back(claim_codes(key_of(expert), module, model, module.rows));
      } else {
        weights_[module.path].tensors.push_back(files_.claim(key_of(expert), {module.rows, module.columns}));
      }
    }
  }

  void tie(const Module& head, const Module& tied_to) {
    if (holds_packed(tied_to))
      refuse("{}: tensor {}.weight is quantised, but Troupe ties a head only to a plain table",
             files_.folder(), tied_to.path);
    const MatrixStack& table = weights_.at(tied_to.path);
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

  void read_stored(const Module& module, const Block& block, std::span<kernels::Bf16> out) const override {
    weights_.at(module.path).read(block, out);
    files_.count_read(out.size_bytes());
  }

  void read_stored_packed(const Module& module, const Block& block,
                          const PackedTarget& target) const override {
    const PackedStack& stack = packed_.at(module.path);
    const size_t first = stack.first + block.expert * stack.expert_step + block.first_row * stack.row_step;
    stack.of(block.expert)
        .read({first, stack.row_step, target.count}, block.first_column, block.columns, target);
    files_.count_read(module.format.packing.bytes(target.count * block.columns));
  }

  TensorFiles files_;
  // By module.
  std::map<std::string, MatrixStack> weights_;
  std::map<std::string, std::vector<float>> vectors_;  // norms and parameters
  std::map<std::string, std::vector<float>> biases_;
  std::map<std::string, PackedStack> packed_;
  std::vector<std::vector<float>> kv_scales_;  // by layer
};

}  // namespace

std::unique_ptr<Weights> open_checkpoint(const std::filesystem::path& folder,
                                         const Architecture& architecture) {
  return std::make_unique<Checkpoint>(folder, architecture);
}

}  // namespace troupe
