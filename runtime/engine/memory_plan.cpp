#include "runtime/engine/memory_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/footprint.h"
#include "runtime/common/error.h"
#include "runtime/model/decoder.h"

namespace troupe {
namespace {

constexpr size_t kMostPages = 1 << 22;
constexpr int kTypicalRank = 16;
// A setting is suggested only if it leaves room for this much context.
constexpr int kUsefulTokens = 2048;

bool on_cpu(const EngineOptions& options) { return options.device == "cpu"; }

kernels::StepLimits step_limits(const EngineOptions& options) {
  const int tokens = options.step_tokens > 0 ? options.step_tokens : on_cpu(options) ? 512 : 2048;
  const int running = options.max_running > 0 ? options.max_running : on_cpu(options) ? 64 : 256;
  const int slices = std::min(running, tokens);
  constexpr int kScoringRows = 32;  // so that a full batch of decodes leaves some for scoring a prompt
  return {.tokens = tokens, .slices = slices, .samples = std::min(slices + kScoringRows, tokens)};
}

size_t typical_adapter_bytes(const Architecture& model, const Sharding& sharding) {
  size_t bytes = model.modules.size() * sizeof(kernels::SiteChange);
  for (size_t site = 0; site < model.modules.size(); ++site) {
    if (model.modules[site].kind != ModuleKind::linear) continue;
    const ModuleSlice& slice = sharding.sites[site];
    bytes += kernels::matrix_tiles(kTypicalRank, slice.row_count() + slice.columns.count) *
             kernels::kTileBytes * std::max(model.modules[site].experts, 1);
  }
  return bytes;
}

// The most that the engine may take.
size_t allowed_bytes(const EngineOptions& options, kernels::MemoryInfo memory) {
  // A pool in RAM is touched only as it fills, and what is free there changes by the minute.
  if (options.pool_bytes > 0) return on_cpu(options) ? memory.total_bytes : memory.free_bytes;
  const size_t margin = on_cpu(options) ? 0 : std::min(memory.total_bytes / 50, memory.free_bytes);
  const double fraction = options.memory_fraction > 0 ? options.memory_fraction : 1;
  return std::min(memory.free_bytes - margin,
                  static_cast<size_t>(fraction * static_cast<double>(memory.total_bytes)));
}

// The plan has no pages if the model doesn't fit.
MemoryPlan try_plan(const Architecture& model, const EngineOptions& options, kernels::MemoryInfo memory) {
  const Sharding sharding = shard_model(model, options.shard);
  const kernels::Footprint footprint = (on_cpu(options) ? kernels::cpu_footprint : kernels::cuda_footprint)(
      backend_options(model, options), Decoder::activation_widths(model, sharding));
  MemoryPlan plan{Decoder::weight_bytes(model, sharding), footprint.workspace_bytes, footprint.graph_bytes,
                  footprint.page_bytes};
  plan.cache = {
      model.cache_windows, step_limits(options).tokens,
      static_cast<int>((sharding.shape.recurrent.state_bytes() + plan.page_bytes - 1) / plan.page_bytes)};
  plan.adapter_bytes =
      (typical_adapter_bytes(model, sharding) + plan.page_bytes - 1) / plan.page_bytes * plan.page_bytes;

  const size_t allowed = allowed_bytes(options, memory);
  const size_t left = allowed - std::min(plan.total_bytes(), allowed);
  if (options.pool_bytes > left) return plan;
  const bool shares_ram = on_cpu(options) && options.memory_fraction == 0;  // with the machine's other work
  const size_t pool = options.pool_bytes > 0 ? options.pool_bytes : shares_ram ? left / 2 : left;
  plan.pages = static_cast<int>(std::min(pool / plan.page_bytes, kMostPages));
  plan.max_context =
      plan.cache.longest_in(plan.pages, options.max_context > 0 ? options.max_context : model.max_context);
  if (plan.max_context == 0) plan.pages = 0;
  return plan;
}

bool would_fit(Architecture model, Quantisation quantisation, const EngineOptions& options,
               kernels::MemoryInfo memory) try {
  if (quantisation != model.quantisation) quantise_at_load(model, quantisation);
  return try_plan(model, options, memory).max_context >= std::min(kUsefulTokens, model.max_context);
} catch (const Error&) {
  return false;  // the model can't take these settings
}

// Advice for a refusal: a smaller pool, or for each quantisation the fewest shards that would do.
std::vector<std::string> settings_that_fit(const Architecture& model, EngineOptions options,
                                           kernels::MemoryInfo memory) {
  std::vector<std::string> settings;
  const int shards = options.shard.count;
  options.max_context = 0;
  options.pool_bytes = 0;
  if (const MemoryPlan plan = try_plan(model, options, memory); plan.pages > 0) {
    return {fmt::format("a `pool` of {}, which it is by default", describe_bytes(plan.pool_bytes()))};
  }
  const std::vector choices = model.stored_packed
                                  ? std::vector{model.quantisation}
                                  : std::vector{Quantisation::none, Quantisation::fp8, Quantisation::nf4};
  for (const Quantisation choice : choices) {
    for (options.shard = {0, 1}; options.shard.count <= 8; options.shard.count *= 2) {
      if (!would_fit(model, choice, options, memory)) continue;
      std::vector<std::string> changes;
      if (choice != model.quantisation) changes.push_back(fmt::format("`quantization: {}`", name_of(choice)));
      if (options.shard.count != shards)
        changes.push_back(fmt::format("`tensor_parallel: {}`", options.shard.count));
      settings.push_back(fmt::format("{}", fmt::join(changes, " with ")));
      break;
    }
  }
  return settings;
}

}  // namespace

kernels::BackendOptions backend_options(const Architecture& architecture, const EngineOptions& options) {
  const Sharding sharding = shard_model(architecture, options.shard);
  kernels::BackendOptions setup{.shape = sharding.shape,
                                .limits = step_limits(options),
                                .threads = options.threads,
                                .first_core = options.first_core,
                                .shard = options.shard,
                                .kv_type = options.kv_type};
  for (int site = 0; site < architecture.shape.sites; ++site) {
    if (!architecture.modules[site].packed) continue;
    const MatrixForm form = matrix_form(architecture, sharding, {site});
    setup.packed_inputs = std::max(setup.packed_inputs, form.most_inputs);
    setup.reorders_inputs |= form.reordered;
  }
  return setup;
}

MemoryPlan plan_memory(const Architecture& architecture, const EngineOptions& options,
                       kernels::MemoryInfo memory) {
  if (options.max_context > architecture.max_context) {
    refuse("the context limit is set to {} tokens, but the model's is {}", options.max_context,
           architecture.max_context);
  }
  MemoryPlan plan = try_plan(architecture, options, memory);
  if (plan.pages > 0) return plan;
  if (options.pool_bytes > 0 && options.pool_bytes < plan.page_bytes * plan.cache.groups()) {
    refuse("a `pool` of {} can't hold one page of {}{}", describe_bytes(options.pool_bytes),
           describe_bytes(plan.page_bytes),
           plan.cache.groups() > 1 ? fmt::format(" for each of {} cache groups", plan.cache.groups()) : "");
  }
  if (options.pool_bytes > 0 && options.pool_bytes < plan.page_bytes * plan.cache.pages_of(1)) {
    refuse("a `pool` of {} can't hold one request, which needs two recurrent states of {}",
           describe_bytes(options.pool_bytes), describe_bytes(plan.state_bytes()));
  }
  const std::vector<std::string> settings = settings_that_fit(architecture, options, memory);
  refuse(
      "the model doesn't fit on {}: weights {}, workspace {}, graphs {} and a pool of {} are more than the "
      "{} that it may use, of {}. {}{}",
      options.device, describe_bytes(plan.weight_bytes), describe_bytes(plan.workspace_bytes),
      describe_bytes(plan.graph_bytes),
      options.pool_bytes > 0 ? describe_bytes(options.pool_bytes) : "any size",
      describe_bytes(allowed_bytes(options, memory)), describe_bytes(memory.total_bytes),
      settings.empty() ? "No setting makes it fit" : "It would fit with ", fmt::join(settings, ", or "));
}

std::string describe_bytes(size_t bytes) {
  auto size = static_cast<double>(bytes);
  if (size < 1024) return fmt::format("{} B", bytes);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if ((size /= 1024) < 1024) return fmt::format("{:.1f} {}", size, unit);
  }
  return fmt::format("{:.1f} TiB", size / 1024);
}

}  // namespace troupe
