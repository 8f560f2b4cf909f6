#include "runtime/adapter/check.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/pack_layout.h"
#include "runtime/adapter/changes.h"
#include "runtime/adapter/pack_bytes.h"
#include "runtime/adapter/precision.h"
#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

template <class Value>
void add_once(std::vector<Value>& values, const std::type_identity_t<Value>& value) {
  if (!std::ranges::count(values, value)) values.push_back(value);
}

std::string last_part(std::string_view path, char separator) {
  while (path.ends_with(separator)) path.remove_suffix(1);
  return std::string(path.substr(path.rfind(separator) + 1));
}

bool may_shift(const ModuleChange& change, const Module& module) {
  return change.bias || change.up_bias || (change.magnitude && module.has_bias);
}

// What build_pack writes if nothing equals the base's.
size_t most_tiles(const ModuleChange& change, const Module& module, int vocab) {
  const auto [inputs, outputs, rows] = module_size(module, vocab);
  const size_t vector = tiles_holding(outputs * sizeof(float));
  if (module.kind == ModuleKind::norm) return module.has_bias ? 2 * vector : vector;
  if (const auto& experts = change.experts) {
    const auto copies = [&](const MatrixStack& stack) { return stack.shared() ? 1 : module.experts; };
    return (experts->shares_down ? 0 : copies(experts->down) * kernels::matrix_tiles(change.rank, inputs)) +
           copies(experts->up) * kernels::matrix_tiles(change.rank, outputs);
  }
  const size_t replaced = change.weight ? rows : change.token_ids.size();
  return kernels::matrix_tiles(change.rank, inputs) + kernels::matrix_tiles(change.rank, outputs) +
         (change.magnitude ? vector : 0) + (may_shift(change, module) ? vector : 0) +
         tiles_holding(replaced * sizeof(int32_t)) + kernels::matrix_tiles(replaced, module.columns);
}

void add_kinds(const ModuleChange& change, const Module& module, std::vector<std::string>& kinds) {
  if (change.down) add_once(kinds, change.magnitude ? "DoRA" : "LoRA");
  if (change.experts) add_once(kinds, "LoRA on experts");
  if (change.up_bias) add_once(kinds, "LoRA bias");
  if (change.bias) add_once(kinds, "own biases");
  if (change.token_rows) add_once(kinds, "trained tokens");
  if (!change.weight) return;
  add_once(kinds, module.kind == ModuleKind::norm ? "own norms"
                  : is_embedding(module)          ? "own embedding"
                                                  : "own head");
}

std::string in_units(size_t bytes) {
  return bytes < 1 << 20 ? fmt::format("{:.1f} KiB", bytes / 1024.0)
                         : fmt::format("{:.1f} MiB", bytes / 1048576.0);
}

}  // namespace

AdapterSummary check_adapter(const AdapterContent& content, const Architecture& architecture,
                             std::string_view model) {
  const AdapterChanges changes = resolve_changes(content, architecture);
  AdapterSummary summary{.changed_modules = static_cast<int>(changes.sites.size()),
                         .vocab = changes.vocab,
                         .base_model = printable(changes.config.base_model),
                         .content_bytes = content.bytes().size(),
                         .warnings = changes.warnings};
  size_t tiles = tiles_holding(architecture.modules.size() * sizeof(kernels::SiteChange));
  for (const auto& [site, change] : changes.sites) {
    const Module& module = architecture.modules[site];
    add_kinds(change, module, summary.kinds);
    add_once(summary.modules, last_part(module.path, '.'));
    if (change.rank > 0) add_once(summary.ranks, change.rank);
    tiles += most_tiles(change, module, changes.vocab);
    if (change.joined)
      summary.load_bytes += change.down->second.bytes.size() + change.up->second.bytes.size();
    if (change.weight || change.token_rows || may_shift(change, module)) summary.exact = false;
  }
  if (changes.score) {
    tiles += tiles_holding(changes.score->second.elements() * sizeof(float));
    summary.kinds.push_back(fmt::format("classifier of {} labels", changes.score->second.shape[0]));
  }
  summary.pack_bytes = tiles * kernels::kTileBytes;
  summary.load_bytes +=
      summary.content_bytes + pack_header_bytes(changes.config.invocation.size()) + summary.pack_bytes;
  // Text files are parsed, copied out of the header and decoded.
  for (const auto& [name, bytes] : content.text_files()) summary.load_bytes += 3 * bytes.size();
  std::ranges::sort(summary.ranks);
  if (changes.config.rslora) summary.kinds.emplace_back("rsLoRA");
  if (!changes.config.invocation.empty()) summary.kinds.emplace_back("aLoRA");
  if (changes.vocab != architecture.shape.vocab) summary.kinds.emplace_back("resized vocabulary");
  for (const auto& [key, tensor] : content.tensors()) summary.parameters += tensor.elements();
  for (const auto& [name, bytes] : content.text_files()) summary.text_files.push_back(name);

  // Only the last parts are compared: one model goes by many folders and owners.
  const std::string named = last_part(summary.base_model, '/');
  const bool same_name = ascii_lower(last_part(model, '/')) == ascii_lower(named);
  if (!model.empty() && !named.empty() && !same_name) {
    summary.warnings.push_back(
        fmt::format("it names {} as its base, not {}; it answers well only on the "
                    "weights that it was trained on",
                    summary.base_model, model));
  }
  // A checkpoint that is published quantised, as gpt-oss is, need not say so in its name.
  if (named.empty() || (same_name && architecture.stored_packed)) return summary;
  if (std::optional<std::string> warning = precision_warning(named, architecture))
    summary.warnings.push_back(std::move(*warning));
  return summary;
}

std::string describe(const AdapterSummary& summary) {
  std::string text;
  const auto line = [&](std::string_view label, const std::string& value) {
    if (!value.empty()) text += fmt::format("{:<12}{}\n", label, value);
  };
  line("kind", fmt::to_string(fmt::join(summary.kinds, ", ")));
  line("rank", fmt::to_string(fmt::join(summary.ranks, ", ")));
  line("modules", fmt::format("{} ({} in all)", fmt::join(summary.modules, ", "), summary.changed_modules));
  line("vocabulary", fmt::format("{} tokens", summary.vocab));
  line("base", summary.base_model);
  line("text files", fmt::to_string(fmt::join(summary.text_files, ", ")));
  line("stored", fmt::format("{} ({} parameters)", in_units(summary.content_bytes), summary.parameters));
  line("memory",
       fmt::format("{}{} of a worker's pool", summary.exact ? "" : "at most ", in_units(summary.pack_bytes)));
  for (const std::string& warning : summary.warnings) line("warning", warning);
  return text;
}

}  // namespace troupe
