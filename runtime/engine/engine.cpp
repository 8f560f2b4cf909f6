#include "runtime/engine/engine.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <thread>

#include "runtime/engine/devices.h"
#include "runtime/engine/step_scheduler.h"
#include "runtime/model/decoder.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr auto kCopyPoll = 50us;
constexpr auto kAuditInterval = 1s;  // an audit reads every page's record

bool on_cpu(const EngineOptions& options) { return options.device == "cpu"; }

kernels::StepLimits step_limits(const EngineOptions& options) {
  const int tokens = options.step_tokens > 0 ? options.step_tokens : on_cpu(options) ? 512 : 2048;
  const int running = options.max_running > 0 ? options.max_running : on_cpu(options) ? 64 : 256;
  const int slices = std::min(running, tokens);
  constexpr int kScoringRows = 32;  // so that a full batch of decodes leaves some for scoring a prompt
  return {.tokens = tokens, .slices = slices, .samples = std::min(slices + kScoringRows, tokens)};
}

// `before` and `after` the weights were loaded.
size_t default_pool_bytes(const EngineOptions& options, kernels::MemoryInfo before,
                          kernels::MemoryInfo after) {
  if (on_cpu(options) && options.memory_fraction == 0)
    return after.free_bytes / 2;  // the machine has other work
  // For what the libraries, the graphs and the workspaces take later.
  const size_t margin = on_cpu(options) ? 0 : std::max<size_t>(size_t{1} << 30, after.total_bytes / 25);
  size_t bytes = after.free_bytes - std::min(margin, after.free_bytes);
  if (options.memory_fraction > 0) {
    const auto allowed =
        static_cast<size_t>(options.memory_fraction * static_cast<double>(after.total_bytes));
    const size_t taken = before.free_bytes - std::min(after.free_bytes, before.free_bytes);
    bytes = std::min(bytes, allowed - std::min(taken, allowed));
  }
  return bytes;
}

int pool_pages(size_t bytes, size_t page_bytes) {
  constexpr size_t kMaxPages = 1 << 22;
  if (bytes < page_bytes)
    refuse("a pool of {} bytes can't hold one page of {} bytes; raise `pool` or free memory", bytes,
           page_bytes);
  return static_cast<int>(std::min(bytes / page_bytes, kMaxPages));
}

int context_limit(const Architecture& model, const EngineOptions& options, int pages) {
  if (options.max_context > model.max_context) {
    refuse("the context limit is set to {} tokens, but the model's is {}", options.max_context,
           model.max_context);
  }
  const int wanted = options.max_context > 0 ? options.max_context : model.max_context;
  const int fits = pages * kernels::kPageTokens;
  if (fits < wanted)
    spdlog::warn("the pool of {} holds {} tokens, which lowers the context limit from {}", options.device,
                 fits, wanted);
  return std::min(wanted, fits);
}

}  // namespace

struct Engine::State {
  std::unique_ptr<kernels::Backend> backend;
  std::optional<Decoder> decoder;
  std::optional<StepScheduler> scheduler;
  EngineInfo info;
  int pipeline_depth = 1;
  std::chrono::steady_clock::time_point next_audit;

  // The device may still be reading the decoder's weights and the scheduler's packs.
  ~State() {
    try {
      for (int step = 0; scheduler && step < steps_on_device; ++step) backend->collect();
      while (backend && backend->finished_copies() < copies_started) std::this_thread::sleep_for(kCopyPoll);
    } catch (const std::exception& error) {
      spdlog::warn("the device failed while stopping: {}", error.what());
    }
  }
  int steps_on_device = 0;
  uint64_t copies_started = 0;
};

Engine::Engine(const Architecture& architecture, const Weights& weights, const EngineOptions& options,
               const BackendFactory& make_backend)
    : state_(std::make_unique<State>()) {
  const kernels::BackendOptions setup{
      .shape = architecture.shape, .limits = step_limits(options), .threads = options.threads};
  state_->backend = make_backend ? make_backend(setup) : open_device(options.device, setup);
  kernels::Backend& backend = *state_->backend;
  const kernels::MemoryInfo before = backend.memory();
  const Decoder& decoder = state_->decoder.emplace(architecture, weights, backend);

  const size_t page_bytes = backend.page_bytes();
  const int pages = pool_pages(
      options.pool_bytes > 0 ? options.pool_bytes : default_pool_bytes(options, before, backend.memory()),
      page_bytes);
  state_->info = {.max_context = context_limit(architecture, options, pages),
                  .max_running = setup.limits.slices,
                  .page_bytes = page_bytes,
                  .pool_bytes = pages * page_bytes,
                  .weight_bytes = decoder.weight_bytes()};
  backend.create_pool(pages);
  state_->scheduler.emplace(SchedulerOptions{.limits = setup.limits,
                                             .pages = pages,
                                             .page_bytes = page_bytes,
                                             .max_context = state_->info.max_context,
                                             .vocab = architecture.shape.vocab,
                                             .long_rope_after = architecture.long_rope_after,
                                             .prefix_cache = options.prefix_cache});
  state_->pipeline_depth = options.pipeline_depth > 0 ? std::min(options.pipeline_depth, 2)
                           : backend.asynchronous()   ? 2
                                                      : 1;
}

Engine::~Engine() = default;

EngineEvents Engine::step() {
  kernels::Backend& backend = *state_->backend;
  StepScheduler& scheduler = *state_->scheduler;

  scheduler.finish_copies(backend.finished_copies());
  const std::optional<kernels::StepPlan> plan = scheduler.schedule();
  for (const PackCopy& copy : scheduler.take_copies()) {
    backend.start_copy(copy.source, copy.pages);
    ++state_->copies_started;
  }
  if (plan) {
    backend.submit(*plan, [&] { state_->decoder->forward(); });
    ++state_->steps_on_device;
  }

  if (state_->steps_on_device >= (plan ? state_->pipeline_depth : 1)) {
    --state_->steps_on_device;
    scheduler.commit(backend.collect());
  } else if (!plan && scheduler.copying()) {
    std::this_thread::sleep_for(kCopyPoll);
  }

  if (const auto now = std::chrono::steady_clock::now(); !scheduler.busy() && now >= state_->next_audit) {
    scheduler.audit_if_idle();
    state_->next_audit = now + kAuditInterval;
  }
  return scheduler.take_events();
}

const EngineInfo& Engine::info() const { return state_->info; }

HostAllocator Engine::host_allocator() const {
  return [backend = state_->backend.get()](size_t bytes) { return backend->allocate_host(bytes); };
}

void Engine::submit(EngineRequest request) { state_->scheduler->submit(std::move(request)); }

void Engine::cancel(RequestId id) { state_->scheduler->cancel(id); }

void Engine::provide_adapter(const std::string& content, std::shared_ptr<const Pack> pack) {
  state_->scheduler->provide_adapter(content, std::move(pack));
}

void Engine::fail_adapter(const std::string& content, const Error& error) {
  state_->scheduler->fail_adapter(content, error);
}

void Engine::forget_adapter(const std::string& content) { state_->scheduler->forget_adapter(content); }

bool Engine::busy() const { return state_->scheduler->busy(); }

EngineStats Engine::stats() const { return state_->scheduler->stats(); }

}  // namespace troupe
