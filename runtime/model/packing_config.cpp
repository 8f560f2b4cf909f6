#include "runtime/model/packing_config.h"

#include <algorithm>
#include <numeric>

#include "runtime/common/error.h"
#include "runtime/model/quantisation_config.h"
#include "runtime/model/tensor_files.h"
#include "runtime/model/weights.h"

namespace troupe {
namespace {

// Other modules that the files hold quantised are widened at load.
bool can_stay_packed(const Module& module) { return module.kind == ModuleKind::linear && !module.narrow; }

void set_format(Module& module, WeightFormat format) {
  format.packing.group = std::gcd(format.packing.group, std::max(module.columns, kernels::kPackedBlock));
  module.format = format;
}

void check_inputs(const Architecture& model) {
  for (const Module& module : model.modules) {
    if (!module.packed || module.columns % kernels::kPackedBlock == 0) continue;
    refuse("the model's {} has {} inputs, but {} needs a multiple of {}", module.path, module.columns,
           name_of(module.format.packing), kernels::kPackedBlock);
  }
}

// The paths by which a tool's settings may name the module. Experts are named by the first of them, or by the
// module that holds them. A multimodal model's text half has had two prefixes.
std::vector<std::string> spellings_of(const Module& module, bool multimodal) {
  std::vector paths = {module.path};
  if (module.experts > 0) {
    const size_t name = module.path.rfind('.');
    paths = {module.path.substr(0, name) + ".0" + module.path.substr(name), module.path.substr(0, name)};
  }
  for (const std::string& path : multimodal ? paths : std::vector<std::string>()) {
    paths.push_back("language_model." + path);
    if (path.starts_with("model.")) paths.push_back("model.language_model" + path.substr(path.find('.')));
  }
  return paths;
}

bool share_input_order(const Architecture& model, const Weights& weights, const std::vector<int>& sites) {
  const Module& first = model.modules[sites.front()];
  for (int expert = 0; expert < first.matrix_count(); ++expert) {
    for (const int site : std::span(sites).subspan(1)) {
      if (!std::ranges::equal(weights.input_groups(first, expert),
                              weights.input_groups(model.modules[site], expert)))
        return false;
    }
  }
  return true;
}

void follow_tensors(const Weights& weights, Architecture& model) {
  for (Module& module : model.modules) {
    module.packed = can_stay_packed(module) && weights.holds_packed(module);
    module.format.reordered = false;
    for (int expert = 0; module.packed && expert < module.matrix_count(); ++expert)
      module.format.reordered |= !weights.input_groups(module, expert).empty();
  }
  for (const LayerSites& layer : model.layers) {
    for (const std::vector<int>& sites : layer.matrices()) {
      if (share_input_order(model, weights, sites)) continue;
      for (const int site : sites) model.modules[site].packed = false;
    }
  }
}

}  // namespace

void choose_packing(const std::filesystem::path& folder, const ConfigFields& file, Quantisation wanted,
                    Architecture& model) {
  const std::optional<QuantisationConfig> config = read_quantisation_config(folder, file);
  if (!config) return quantise_at_load(model, wanted);
  model.stored_packed = true;
  model.quantisation = config->only_fp8 ? Quantisation::fp8 : config->method;
  for (Module& module : model.modules) {
    if (module.kind == ModuleKind::norm) continue;
    const std::vector<std::string> paths = spellings_of(module, file.has("text_config"));
    set_format(module, config->format_of(paths));
    // gpt-oss has only its experts in MXFP4, and bitsandbytes can't quantise experts.
    const bool reached =
        module.experts > 0 ? config->method != Quantisation::nf4 : config->method != Quantisation::mxfp4;
    module.packed =
        module.format.packing.packed() && can_stay_packed(module) && reached && !config->leaves_out(paths);
  }
  const bool has_tensors = has_weight_files(folder);
  if (has_tensors) follow_tensors(*open_checkpoint(folder, model), model);
  // A tool's settings file may be left over beside plain weights. Only a node with the tensors can tell.
  const bool may_be_plain = !has_tensors && wanted != Quantisation::none && wanted != config->method;
  if (config->has_own_file && (may_be_plain || std::ranges::none_of(model.modules, &Module::packed))) {
    model.stored_packed = false;
    return quantise_at_load(model, wanted);
  }
  if (wanted != Quantisation::none && wanted != config->method && wanted != model.quantisation) {
    refuse("{}: the model is stored in {}, so it can't be quantised to {}", file.where(),
           name_of(model.quantisation), name_of(wanted));
  }
  check_inputs(model);
}

void quantise_at_load(Architecture& model, Quantisation wanted) {
  if (wanted != Quantisation::none && wanted != Quantisation::nf4 && wanted != Quantisation::fp8) {
    refuse("the model is not stored in {}, and at load Troupe quantises only to nf4 or fp8", name_of(wanted));
  }
  model.quantisation = wanted;
  pack_projections(model, wanted == Quantisation::nf4   ? kernels::kNf4
                          : wanted == Quantisation::fp8 ? kernels::kFp8
                                                        : kernels::Packing{});
}

void pack_projections(Architecture& model, kernels::Packing packing) {
  for (Module& module : model.modules) {
    if (!can_stay_packed(module)) continue;
    set_format(module, {packing});
    module.packed = packing.packed();
  }
  check_inputs(model);
}

}  // namespace troupe
