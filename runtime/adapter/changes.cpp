#include "runtime/adapter/changes.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "runtime/adapter/module_rules.h"
#include "runtime/adapter/split_tensors.h"
#include "runtime/adapter/tensor_checks.h"
#include "runtime/adapter/tensor_key.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr std::string_view kTrainedElsewhere = "check that the adapter was trained on this model";
// Tinker's name for the head, which its "all-linear" includes.
constexpr const char* kUnembedding = "unembed_tokens";
constexpr std::string_view kScore = "score";

KeyedTensor either(KeyedTensor first, KeyedTensor second) { return first ? first : second; }

bool is_table(const Module& module) { return is_embedding(module) || module.kind == ModuleKind::head; }

bool can_have(const Module& module, TensorRole role) {
  using enum TensorRole;
  const bool multiplies = module.kind == ModuleKind::linear || module.kind == ModuleKind::head;
  if (role == down || role == up || role == up_bias) return multiplies;
  if (role == embedding_down || role == embedding_up) return is_embedding(module);
  if (role == magnitude) return module.kind != ModuleKind::norm;
  if (role == bias || role == base_bias) return module.has_bias;
  if (role == token_rows) return is_table(module);
  return true;
}

class ChangeResolver {
 public:
  ChangeResolver(const AdapterContent& content, const Architecture& architecture)
      : content_(content),
        model_(architecture),
        result_{.config = parse_lora_config(content.config())},
        config_(result_.config),
        rules_(config_),
        split_(architecture, config_, rules_) {}

  AdapterChanges resolve() && {
    result_.warnings = config_.warnings;
    sort_tensors();
    for (const auto& [site, tensors] : found_) {
      read_low_rank(site);
      read_replacements(site);
    }
    split_.resolve(result_.sites);
    if (model_.tied_head && !config_.classifier) tie_head();
    check_config_is_met();
    check_names_exist();
    result_.vocab = find_vocab();
    check_tensors(result_, model_);
    std::erase_if(result_.sites, [](const auto& site) { return site.second.path.empty(); });
    return std::move(result_);
  }

 private:
  void sort_tensors() {
    std::unordered_map<std::string, int> sites;
    for (int site = 0; site < std::ssize(model_.modules); ++site) {
      const Module& module = model_.modules[site];
      sites[bare_module_path(module.path)] = site;
      if (!module.old_path.empty()) sites[bare_module_path(module.old_path)] = site;
    }
    sites[kUnembedding] = model_.head;
    int unused = 0;
    std::vector<std::string_view> started_at_zero;
    for (const auto& tensor : content_.tensors()) {
      const std::string& key = tensor.first;
      const auto [path, role] = parse_tensor_key(key);
      if (role == TensorRole::training_state) continue;
      if (role == TensorRole::unknown) refuse("tensor {} is no part of a LoRA adapter; remove it", key);
      const std::string bare = bare_module_path(path);
      if (model_.is_unused(bare + ".")) {
        ++unused;
        continue;
      }
      if (role == TensorRole::up || role == TensorRole::embedding_down)
        started_at_zero.push_back(tensor.second.bytes);
      if (config_.classifier && bare == kScore) {
        take_score(role, &tensor);
        continue;
      }
      if (split_.take({path, role}, &tensor)) continue;
      has_unembedding_ |= bare == kUnembedding;
      const auto site = sites.find(bare);
      if (bare == kScore)
        refuse("tensor {} is a classifier's; set task_type to SEQ_CLS in {}", key, kAdapterConfigFile);
      if (site == sites.end() || (config_.classifier && site->second == model_.head)) {
        refuse("tensor {} is for {}, which this {} model of {} layers lacks; {}", key, path, model_.family,
               model_.shape.layers, kTrainedElsewhere);
      }
      if (!can_have(model_.modules[site->second], role)) {
        refuse("tensor {} has no counterpart in this model's {}; {}", key, path, kTrainedElsewhere);
      }
      const auto [slot, added] = found_[site->second].emplace(role, &tensor);
      if (!added) refuse_twins(slot->second, &tensor);
      result_.sites[site->second].path = path;
    }
    if (found_.empty() && split_.empty() && !result_.score)
      refuse("the adapter has no tensors for this model; save it again after training");
    const auto is_zero = [](std::string_view bytes) { return bytes.find_first_not_of('\0') == bytes.npos; };
    if (!started_at_zero.empty() && std::ranges::all_of(started_at_zero, is_zero))
      warn("each lora_B is zero, as before training, so its updates have no effect");
    if (unused)
      warn(fmt::format("its {} tensors for images or other unused parts have no effect on text", unused));
  }

  void take_score(TensorRole role, KeyedTensor tensor) {
    if (role == TensorRole::base_weight) return;  // the untrained one, under modules_to_save's wrapper
    if (role != TensorRole::weight && role != TensorRole::saved_weight) {
      refuse("tensor {} is not served: a score head is one whole matrix, so leave it out of target_modules",
             tensor->first);
    }
    if (result_.score) refuse_twins(result_.score, tensor);
    result_.score = tensor;
  }

  void read_low_rank(int site) {
    using enum TensorRole;
    ModuleChange& change = result_.sites[site];
    change.down = either(find(site, down), find(site, embedding_down));
    change.up = either(find(site, up), find(site, embedding_up));
    change.up_bias = find(site, up_bias);
    change.magnitude = find(site, magnitude);
    const KeyedTensor any = either(either(change.down, change.up), either(change.up_bias, change.magnitude));
    if (!any) return;
    if (!change.down || !change.up) refuse_half_update(any, change.down != nullptr);
    const bool as_parameter = is_target_parameter(site);
    if (!is_target(site) && !as_parameter && config_.names_targets() &&
        !(site == model_.head && (shares_update() || has_unembedding_))) {
      refuse(
          "tensor {} is for a module that target_modules, exclude_modules and layers_to_transform leave out, "
          "so PEFT would ignore it; correct {}",
          any->first, kAdapterConfigFile);
    }
    const std::string rule_path = as_parameter ? change.path + ".weight" : change.path;
    change.rank = rules_.rank(rule_path);
    if (change.rank > kMaxAdapterRank)
      refuse("{} has rank {}; the limit is {}", change.path, change.rank, kMaxAdapterRank);
    change.scale = rules_.scale(rule_path);
    match_flag("lora_bias", config_.lora_bias && !is_embedding(model_.modules[site]), change.up_bias, change);
    if (config_.dora || !change.magnitude) {
      match_flag("use_dora", config_.dora.value_or(false), change.magnitude, change);
    } else if (path_ends_with(change.path, "q_proj") || path_ends_with(change.path, "k_proj")) {
      refuse(
          "tensor {} is DoRA's, but {} has no use_dora. torchtune saves it so, and may leave the magnitudes "
          "of q_proj and k_proj in another order than lora_B; if they are in order, set use_dora to true",
          change.magnitude->first, kAdapterConfigFile);
    } else {
      warn("its config has no use_dora, but it has DoRA's magnitudes, so it is served as DoRA");
    }
  }

  static void match_flag(std::string_view field, bool set, KeyedTensor tensor, const ModuleChange& change) {
    if (tensor && !set) {
      refuse("tensor {} needs {} to be true; correct {}", tensor->first, field, kAdapterConfigFile);
    }
    if (set && !tensor) {
      refuse("{} is true, but {} lacks the tensor for it; save the adapter again", field, change.path);
    }
  }

  void read_replacements(int site) {
    using enum TensorRole;
    ModuleChange& change = result_.sites[site];
    const KeyedTensor trained = either(find(site, weight), find(site, saved_weight));
    change.weight = either(trained, find(site, base_weight));
    change.own_weight = trained && (rules_.is_saved(change.path) || find(site, saved_weight));
    change.bias = either(find(site, bias), find(site, base_bias));
    if (change.weight && model_.modules[site].kind == ModuleKind::linear) {
      refuse(
          "tensor {} replaces a whole linear layer, but modules_to_save is served only for embeddings, the "
          "head and norms; put that layer in target_modules, or merge the adapter",
          change.weight->first);
    }
    change.token_rows = find(site, token_rows);
    if (const TrainableTokens* tokens = listed_tokens(site)) change.token_ids = tokens->ids;
  }

  // Carries changes over between a tied embedding and head, as PEFT does. docs/adapters.md has the cases.
  void tie_head() {
    ModuleChange& embedding = result_.sites[model_.embedding];
    ModuleChange& head = result_.sites[model_.head];
    // A weight that PEFT loads into the base's own table changes both the embedding and the head.
    const auto underneath = [&](int site) {
      return result_.sites[site].own_weight ? find(site, TensorRole::base_weight)
                                            : result_.sites[site].weight;
    };
    const KeyedTensor table = same_tensor(underneath(model_.embedding), underneath(model_.head),
                                          "list both in modules_to_save to keep them apart");
    if (!embedding.own_weight) embedding.weight = table;
    if (!head.own_weight) head.weight = table;

    constexpr std::string_view kUntie = "set ensure_weight_tying to false to keep them apart";
    if (embedding.own_weight && ties_by_flag(find(model_.head, TensorRole::weight))) {
      head.weight = same_tensor(embedding.weight, find(model_.head, TensorRole::weight), kUntie);
      head.own_weight = true;
    }
    if (shares_update() && head.down) {
      require_transposed(head.down, embedding.up, kUntie);
      require_transposed(head.up, embedding.down, kUntie);
    } else if (shares_update()) {
      head.down = embedding.up;
      head.up = embedding.down;
      head.transposed = true;
      head.rank = embedding.rank;
      head.scale = rules_.scale(path_of(model_.head));
      match_flag("use_dora", embedding.magnitude, nullptr, {.path = path_of(model_.head)});
    }
    const TrainableTokens* head_tokens = listed_tokens(model_.head);
    if (embedding.token_rows && !head.own_weight &&
        (!head_tokens || head_tokens->ids == embedding.token_ids)) {
      head.token_rows = same_tensor(embedding.token_rows, head.token_rows, "save the adapter again");
      head.token_ids = embedding.token_ids;
    }
    for (const int site : {model_.embedding, model_.head}) {
      ModuleChange& change = result_.sites[site];
      if (change.weight || change.down || change.token_rows) change.path = path_of(site);
    }
  }

  // PEFT heeds ensure_weight_tying only if the embedding is named embed_tokens, or if the config lists the
  // head, whose tensors are then in the file.
  bool ties_by_flag(bool head_is_saved) const {
    return model_.tied_head && config_.ensure_weight_tying &&
           (head_is_saved || path_ends_with(model_.modules[model_.embedding].path, "embed_tokens"));
  }
  bool shares_update() const {
    return find(model_.embedding, TensorRole::embedding_down) &&
           ties_by_flag(find(model_.head, TensorRole::down));
  }

  // What the config promises must be in the file: PEFT would go on with untrained values.
  void check_config_is_met() {
    static const ModuleChange kNone;
    const auto name_of = [](const Module& module) { return module.path.substr(module.path.rfind('.') + 1); };
    std::set<std::string> trained;
    for (const auto& [site, change] : result_.sites) {
      if (change.down) trained.insert(name_of(model_.modules[site]));
    }
    for (int site = 0; site < std::ssize(model_.modules); ++site) {
      if (config_.classifier && site == model_.head) continue;
      const Module& module = model_.modules[site];
      const ModuleChange& change = result_.sites.contains(site) ? result_.sites[site] : kNone;
      if (!change.down && !change.experts && is_target_parameter(site)) {
        refuse("target_parameters includes {}, but the file has no tensors for it; {}", parameter_key(site),
               kTrainedElsewhere);
      }
      // Trainers differ on whether target_modules reaches experts, and a regular expression a narrow
      // projection. So the file may lack those, and PEFT then leaves them unchanged.
      const bool may_lack = module.experts > 0 || (module.narrow && config_.targets.regex);
      if (!change.down && !may_lack && is_target(site)) {
        // PEFT spells "all-linear" out when it saves. Tinker writes it, whichever projections were trained.
        const bool never_trained =
            config_.targets.regex == "all-linear" && !trained.contains(name_of(module));
        if (module.kind == ModuleKind::linear && !never_trained) {
          refuse(
              "target_modules includes {}, but the file has no tensors for it; {}, or name it in "
              "exclude_modules",
              module.path, kTrainedElsewhere);
        }
        // Unsloth and others list the tables as targets, and then save them whole or not at all.
        if (!change.weight) {
          warn(fmt::format("{} is a target but has no tensors, so it is unchanged",
                           never_trained ? name_of(module) : module.path));
        }
      }
      if (!change.own_weight && rules_.is_saved(path_of(site))) {
        refuse("modules_to_save includes {}, but the file has no weight for it; save the adapter again",
               module.path);
      }
      if (!change.token_rows && listed_tokens(site)) {
        refuse("trainable_token_indices includes {}, but the file has no rows for it; save the adapter again",
               module.path);
      }
      if (change.token_rows && change.token_ids.empty()) {
        refuse("tensor {} needs trainable_token_indices; correct {}", change.token_rows->first,
               kAdapterConfigFile);
      }
    }
  }

  void check_names_exist() const {
    for (const std::string& name : config_.parameters) {
      bool named = false;
      for (int site = 0; site < std::ssize(model_.modules) && !named; ++site)
        named = path_ends_with(parameter_key(site), name);
      if (!named) {
        refuse("target_parameters names {}, which is no weight of this model's experts or linear layers; {}",
               printable(name), kTrainedElsewhere);
      }
    }
    for (const TrainableTokens& tokens : config_.trainable_tokens) {
      const auto named = [&](const auto& site) { return path_ends_with(site.second.path, tokens.module); };
      if (!tokens.module.empty() && std::ranges::none_of(result_.sites, named)) {
        refuse("trainable_token_indices names {}, which this model lacks; {}", printable(tokens.module),
               kTrainedElsewhere);
      }
    }
  }

  // The first tensor with an axis for the vocabulary gives its size. check_tensors holds the others to that.
  int find_vocab() {
    const auto side = [](KeyedTensor tensor, size_t axis) {
      return tensor && tensor->second.shape.size() == 2 ? tensor->second.shape[axis] : 0;
    };
    const ModuleChange& embedding = result_.sites[model_.embedding];
    const ModuleChange& head = result_.sites[model_.head];
    int64_t vocab = 0;
    for (const int64_t size :
         {side(embedding.weight, 0), side(head.weight, 0), side(embedding.down, 1), side(head.up, 0)}) {
      if (vocab == 0) vocab = size;
    }
    if (vocab == 0) {
      vocab = model_.shape.vocab;
      for (const int64_t id : embedding.token_ids) vocab = std::max(vocab, id + 1);
    }
    if (vocab > model_.shape.vocab + kernels::kMaxAddedTokens) {
      refuse("the adapter's vocabulary has {} tokens and the model's {}, and at most {} can be added; {}",
             vocab, model_.shape.vocab, kernels::kMaxAddedTokens, kTrainedElsewhere);
    }
    return static_cast<int>(vocab);
  }

  KeyedTensor find(int site, TensorRole role) const {
    const auto tensors = found_.find(site);
    return tensors != found_.end() && tensors->second.contains(role) ? tensors->second.at(role) : nullptr;
  }
  std::string path_of(int site) const {
    return found_.contains(site) ? result_.sites.at(site).path : model_.modules[site].path;
  }
  bool is_target(int site) {
    const Module& module = model_.modules[site];
    const std::string path = path_of(site);
    return rules_.is_target(module, path) || (path != module.path && rules_.is_target(module, module.path));
  }
  // As target_parameters would name the module's weights; empty if it can't.
  std::string parameter_key(int site) const {
    const Module& module = model_.modules[site];
    if (module.kind != ModuleKind::linear) return {};
    if (module.experts == 0) return module.transposed ? "" : path_of(site) + ".weight";
    const ExpertSites& experts = *model_.layers[module.layer].experts;
    return experts.path + (site == experts.down ? ".down_proj" : ".gate_up_proj");
  }
  bool is_target_parameter(int site) const { return rules_.is_target_parameter(parameter_key(site)); }
  const TrainableTokens* listed_tokens(int site) const {
    const std::string path = path_of(site);
    for (const TrainableTokens& tokens : config_.trainable_tokens) {
      if (tokens.module.empty() ? site == model_.embedding : path_ends_with(path, tokens.module))
        return &tokens;
    }
    return nullptr;
  }
  void warn(const std::string& warning) {
    if (!std::ranges::count(result_.warnings, warning)) result_.warnings.push_back(warning);
  }

  const AdapterContent& content_;
  const Architecture& model_;
  AdapterChanges result_;
  const LoraConfig& config_;
  ModuleRules rules_;
  SplitTensors split_;
  bool has_unembedding_ = false;
  std::map<int, std::map<TensorRole, KeyedTensor>> found_;
};

}  // namespace

ModuleSize module_size(const Module& module, int vocab) {
  const bool of_tokens = module.kind == ModuleKind::embedding || module.kind == ModuleKind::head;
  const int rows = of_tokens ? vocab : module.rows;
  return is_embedding(module) ? ModuleSize{rows, module.columns, rows}
                              : ModuleSize{module.columns, rows, rows};
}

AdapterChanges resolve_changes(const AdapterContent& content, const Architecture& architecture) {
  return ChangeResolver(content, architecture).resolve();
}

}  // namespace troupe
