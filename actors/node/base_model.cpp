#include "actors/node/base_model.h"

#include "runtime/common/json.h"
#include "runtime/common/sha256.h"
#include "runtime/transfer/transfers.h"

namespace troupe {
namespace {

std::string short_digest(std::string_view bytes) { return sha256_hex(bytes).substr(0, 12); }

// Of one row of each matrix: any further training changes that, and reading all would take minutes.
std::string sample_digest(const Architecture& architecture, const Weights& weights) {
  std::string sample;
  for (const Module& module : architecture.modules) {
    if (module.kind == ModuleKind::norm) continue;
    std::vector<kernels::Bf16> row(module.columns);
    weights.read_rows(module, module.rows / 2, row);
    sample.append(reinterpret_cast<const char*>(row.data()), row.size() * sizeof(kernels::Bf16));
  }
  return short_digest(sample);
}

// It names the quantisation that is asked for, since a node without tensors may not know how they are stored.
wire::Identity identify(const NodeSettings& settings, const Architecture& architecture,
                        const Weights* weights) {
  SortedJson config = read_json_object(settings.model_folder / "config.json", kMaxModelConfigKeys);
  // These say who saved the model, not what it is.
  for (const char* key : {"_name_or_path", "transformers_version"}) config.erase(key);
  return {TROUPE_VERSION, ucx_version(),
          fmt::format("{} with config {} and quantisation {}", architecture.family,
                      short_digest(config.dump()), name_of(settings.quantization)),
          weights ? sample_digest(architecture, *weights) : ""};
}

}  // namespace

BaseModel read_base_model(const NodeSettings& settings) {
  BaseModel model{read_architecture(settings.model_folder, settings.quantization)};
  if (!settings.workers.empty()) {
    model.weights = settings.random_weights ? random_weights(model.architecture, 0)
                                            : open_checkpoint(settings.model_folder, model.architecture);
  }
  if (settings.front || settings.head) {
    const ModelText own(read_text_files(settings.model_folder));
    model.text = std::make_shared<ModelText>(
        settings.chat_template.empty() ? own : own.with_chat_template(settings.chat_template));
  }
  model.identity = identify(settings, model.architecture, model.weights.get());
  return model;
}

}  // namespace troupe
