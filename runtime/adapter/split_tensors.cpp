#include "runtime/adapter/split_tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/adapter/tensor_checks.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr std::string_view kExperts = ".experts";
// Experts with no update are zeros in a pack, so without a limit a small file could fill a node's memory.
constexpr size_t kMaxAbsentBytes = size_t{512} << 20;
// Joined parts lie in memory, padded with zeros.
constexpr int kMaxPartRank = 128;

int64_t size_along(KeyedTensor tensor, size_t axis) {
  return axis < tensor->second.shape.size() ? tensor->second.shape[axis] : 0;
}

std::string holder_of(const std::string& path) {
  return path.substr(0, path.rfind(kExperts) + kExperts.size());
}

void put(std::map<int, ModuleChange>& sites, int site, ModuleChange change) {
  if (const auto [place, added] = sites.try_emplace(site, change); !added)
    refuse("the adapter has two updates to the same weights, at {} and {}; remove one", place->second.path,
           change.path);
}

// Splits an update whose lora_B has the outputs of both the gate and the up projection.
void put_halves(std::map<int, ModuleChange>& sites, const ExpertSites& experts, int rows,
                ModuleChange change) {
  const ExpertUpdates both = *change.experts;
  for (const bool up : {false, true}) {
    change.experts = {both.down, both.up.half(up, rows, experts.interleaved), up};
    put(sites, up ? experts.up : experts.gate, change);
  }
}

struct JoinedTensors {
  std::vector<float> down;
  std::vector<float> up;
  NamedTensors tensors;
};

}  // namespace

SplitTensors::SplitTensors(const Architecture& model, const LoraConfig& config, ModuleRules& rules)
    : model_(model), config_(config), rules_(rules) {
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    const LayerSites& layer = model.layers[index];
    if (layer.experts) expert_layers_[bare_module_path(layer.experts->path)] = index;
    if (!layer.recurrence) continue;
    const std::string path = bare_module_path(model.modules[layer.recurrence->in.front()].path);
    if (path.ends_with("qkv")) recurrent_layers_[path.substr(0, path.size() - 3)] = index;
  }
}

bool SplitTensors::take(const TensorKey& key, KeyedTensor tensor) {
  const std::string bare = bare_module_path(key.path);
  const bool of_experts = bare.find(kExperts) != std::string::npos;
  if (!of_experts && !bare.ends_with('q') && !bare.ends_with('k') && !bare.ends_with('v')) return false;
  const std::string holder = of_experts ? holder_of(bare) : bare.substr(0, bare.size() - 1);
  const auto& layers = of_experts ? expert_layers_ : recurrent_layers_;
  const auto layer = layers.find(holder);
  if (layer == layers.end()) return false;

  if (key.role != TensorRole::down && key.role != TensorRole::up)
    refuse("tensor {} can't be served: {} takes only lora_A and lora_B", tensor->first, key.path);
  Pair& pair = holders_[{layer->second, of_experts}][bare.substr(holder.size())];
  KeyedTensor& slot = key.role == TensorRole::down ? pair.down : pair.up;
  if (slot) refuse_twins(slot, tensor);
  slot = tensor;
  pair.path = key.path;
  return true;
}

void SplitTensors::resolve(std::map<int, ModuleChange>& sites) {
  for (auto& [holder, pairs] : holders_) {
    for (const auto& [name, pair] : pairs) {
      if (!pair.down || !pair.up) refuse_half_update(pair.down ? pair.down : pair.up, pair.down != nullptr);
    }
    const LayerSites& layer = model_.layers[holder.first];
    if (holder.second) {
      resolve_experts(*layer.experts, pairs, sites);
    } else {
      const int site = layer.recurrence->in.front();
      put(sites, site, join_parts(model_.modules[site], pairs));
    }
  }
}

void SplitTensors::resolve_experts(const ExpertSites& experts, Pairs& pairs,
                                   std::map<int, ModuleChange>& sites) {
  for (const char* nesting : {"", ".base_layer"}) {
    if (const auto pair = pairs.extract(nesting)) add_fused(experts, pair.mapped(), sites);
  }
  for (const auto& [site, name, short_name] : {std::tuple{experts.gate, ".gate_proj", ".w1"},
                                               {experts.up, ".up_proj", ".w3"},
                                               {experts.down, ".down_proj", ".w2"}}) {
    const Module& module = model_.modules[site];
    if (const auto pair = pairs.extract(short_name)) put(sites, site, stacked(module, pair.mapped()));
    if (auto change = one_by_one(module, module.rows, {".", name}, pairs))
      put(sites, site, std::move(*change));
  }
  // Unsloth's 4-bit gpt-oss holds its experts in two lists.
  const Module& gate = model_.modules[experts.gate];
  if (const auto change = one_by_one(gate, 2 * gate.rows, {".gate_up_projs.", ""}, pairs))
    put_halves(sites, experts, gate.rows, *change);
  const Module& down = model_.modules[experts.down];
  if (const auto change = one_by_one(down, down.rows, {".down_projs.", ""}, pairs))
    put(sites, experts.down, *change);
  if (!pairs.empty()) {
    refuse(
        "tensor {} fits none of this model's {} experts in any known layout; check that the adapter was "
        "trained on this model",
        pairs.begin()->second.down->first, model_.shape.experts.count);
  }
}

ModuleChange SplitTensors::begin_change(const Pair& pair, const std::string& rule_path, bool is_target,
                                        int most_rank) {
  if (!is_target && config_.names_targets()) {
    refuse(
        "tensor {} is for weights that target_modules and target_parameters leave out, so PEFT would ignore "
        "it; correct {}",
        pair.down->first, kAdapterConfigFile);
  }
  if (config_.dora == true || config_.lora_bias)
    refuse("{} is true, but {} can't have its tensor", config_.lora_bias ? "lora_bias" : "use_dora",
           pair.path);
  ModuleChange change{.path = pair.path, .rank = rules_.rank(rule_path), .scale = rules_.scale(rule_path)};
  if (change.rank > most_rank)
    refuse("{} has rank {}; the limit there is {}", pair.path, change.rank, most_rank);
  return change;
}

// PEFT's keys don't say whether a pair is for gate_up_proj or for down_proj, so its shapes decide.
void SplitTensors::add_fused(const ExpertSites& experts, const Pair& pair,
                             std::map<int, ModuleChange>& sites) {
  const Module& gate = model_.modules[experts.gate];
  const bool in_three = pair.down->second.shape.size() == 3;
  const bool is_down =
      size_along(pair.down, in_three ? 2 : 1) == gate.rows && size_along(pair.up, 0) == gate.columns;
  const Module& module = is_down ? model_.modules[experts.down] : gate;
  const std::string holder = holder_of(pair.path);
  const std::string key = holder + (is_down ? ".down_proj" : ".gate_up_proj");
  const bool as_modules = is_down ? rules_.is_target(module, holder + ".0.down_proj")
                                  : rules_.is_target(module, holder + ".0.gate_proj") &&
                                        rules_.is_target(module, holder + ".0.up_proj");
  ModuleChange change =
      begin_change(pair, key, as_modules || rules_.is_target_parameter(key), kernels::kMaxExpertRank);
  const int64_t count = module.experts;
  const int64_t rows = in_three ? size_along(pair.down, 1) * count : size_along(pair.down, 0);
  // PEFT doubles the rank and alpha of the two modules that it fuses.
  if (as_modules && !is_down && rows == 2 * count * change.rank &&
      2 * change.rank <= kernels::kMaxExpertRank) {
    change.rank *= 2;
    if (config_.rslora) change.scale *= std::sqrt(2.0);
  }

  const int64_t rank = change.rank;
  const int64_t inputs = module.columns;
  const int64_t outputs = is_down ? module.rows : 2 * module.rows;
  check_tensor(pair.down, in_three ? std::vector{count, rank, inputs} : std::vector{count * rank, inputs});
  check_tensor(pair.up, in_three ? std::vector{outputs, rank, count} : std::vector{outputs, count * rank});
  const bool in_blocks = config_.expert_blocks && !in_three;
  const MatrixStack down{
      {pair.down->second}, static_cast<size_t>(inputs), 1, static_cast<size_t>(rank * inputs)};
  const MatrixStack up{{pair.up->second},
                       static_cast<size_t>(count * rank),
                       static_cast<size_t>(in_blocks ? 1 : count),
                       static_cast<size_t>(in_blocks ? rank : 1)};
  change.experts = {down, up};
  if (is_down) return put(sites, experts.down, change);
  put_halves(sites, experts, gate.rows, change);
}

ModuleChange SplitTensors::stacked(const Module& module, const Pair& pair) {
  const std::string as_one = holder_of(pair.path) + ".0" + module.path.substr(module.path.rfind('.'));
  ModuleChange change =
      begin_change(pair, pair.path, rules_.is_target(module, pair.path) || rules_.is_target(module, as_one),
                   kernels::kMaxExpertRank);
  const auto stack = [&](KeyedTensor tensor, int64_t rows, int64_t columns) {
    const bool shared = size_along(tensor, 0) == 1;
    check_tensor(tensor, {shared ? 1 : module.experts, rows, columns});
    return MatrixStack{
        {tensor->second}, static_cast<size_t>(columns), 1, static_cast<size_t>(shared ? 0 : rows * columns)};
  };
  change.experts = {stack(pair.down, change.rank, module.columns), stack(pair.up, module.rows, change.rank)};
  return change;
}

std::optional<ModuleChange> SplitTensors::one_by_one(const Module& module, int outputs,
                                                     const Spelling& spelling, Pairs& pairs) {
  const auto name_of = [&](int expert) {
    return fmt::format("{}{}{}", spelling.before, expert, spelling.after);
  };
  std::optional<ModuleChange> change;
  ExpertUpdates updates;
  std::vector<int> absent;
  for (int expert = 0; expert < module.experts; ++expert) {
    const auto found = pairs.extract(name_of(expert));
    updates.down.tensors.push_back(found ? found.mapped().down->second : TensorView{});
    updates.up.tensors.push_back(found ? found.mapped().up->second : TensorView{});
    if (!found) {
      absent.push_back(expert);
      continue;
    }
    const Pair& pair = found.mapped();
    const ModuleChange own =
        begin_change(pair, pair.path, rules_.is_target(module, pair.path), kernels::kMaxExpertRank);
    if (!change) change = own;
    if (own.rank != change->rank || own.scale != change->scale) {
      refuse(
          "rank_pattern or alpha_pattern sets {} apart from {}; a layer's experts must have one rank and "
          "alpha",
          own.path, change->path);
    }
    check_tensor(pair.down, {own.rank, module.columns});
    check_tensor(pair.up, {outputs, own.rank});
  }
  if (!change) return change;
  for (const int expert : absent) {
    const std::string path = holder_of(change->path) + name_of(expert);
    if (rules_.is_target(module, path))
      refuse(
          "target_modules includes {}, but the file has no tensors for it; save the adapter again, or name "
          "it in exclude_modules",
          path);
  }
  absent_bytes_ +=
      absent.size() * kernels::matrix_tiles(change->rank, module.columns + outputs) * kernels::kTileBytes;
  if (absent_bytes_ > kMaxAbsentBytes) {
    refuse(
        "the adapter leaves out experts beside {}, whose zeros would take over {} MiB of a pool; train all "
        "of a layer's experts, or merge the adapter",
        change->path, kMaxAbsentBytes >> 20);
  }
  updates.down.row_step = module.columns;
  updates.up.row_step = change->rank;
  change->experts = std::move(updates);
  return change;
}

// Joins separate updates for q, k and v into one for the fused projection. Its rank is the sum of theirs, and
// its lora_B is zero outside each part's own outputs.
ModuleChange SplitTensors::join_parts(const Module& module, const Pairs& pairs) {
  std::vector<ModuleChange> parts;
  int rank = 0;
  for (const auto& [name, pair] : pairs) {
    parts.push_back(begin_change(pair, pair.path, rules_.is_target(module, pair.path), kMaxPartRank));
    const int keys = model_.shape.recurrent.key_width();
    check_tensor(pair.down, {parts.back().rank, module.columns});
    check_tensor(pair.up, {name == "v" ? module.rows - 2 * keys : keys, parts.back().rank});
    rank += parts.back().rank;
  }

  const auto joined = std::make_shared<JoinedTensors>();
  joined->up.resize(size_t{1} * module.rows * rank);
  auto part = parts.begin();
  for (const auto& [name, pair] : pairs) {
    const size_t first_rank = joined->down.size() / module.columns;
    const size_t first_output = std::string_view("qkv").find(name) * model_.shape.recurrent.key_width();
    std::ranges::copy(pair.down->second.floats(), std::back_inserter(joined->down));
    const std::vector<float> up = pair.up->second.floats();
    for (size_t i = 0; i < up.size(); ++i)
      joined->up[(first_output + i / part->rank) * rank + first_rank + i % part->rank] = up[i] * part->scale;
    ++part;
  }
  const auto keyed = [&](KeyedTensor named_as, int64_t rows, const std::vector<float>& values) {
    const TensorView view{DType::f32,
                          {rows, std::ssize(values) / rows},
                          {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}};
    return &*joined->tensors.emplace(named_as->first, view).first;
  };
  const Pair& first = pairs.begin()->second;
  return {.path = first.path,
          .rank = rank,
          .scale = 1,
          .down = keyed(first.down, rank, joined->down),
          .up = keyed(first.up, module.rows, joined->up),
          .joined = joined};
}

}  // namespace troupe
