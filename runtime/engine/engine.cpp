#include "runtime/engine/engine.h"

#include <spdlog/spdlog.h>

#include <chrono>

#include "runtime/engine/step_costs.h"
#include "runtime/engine/step_scheduler.h"
#include "runtime/group/messages.h"
#include "runtime/group/pack_courier.h"

namespace troupe {
namespace {

constexpr auto kAuditInterval = std::chrono::seconds(1);       // an audit reads every page's record
constexpr auto kLeastPatience = std::chrono::milliseconds(2);  // for a step's guides

// Returns the pages of the smallest pool, since one page table serves them all.
int meet_followers(const ModelShard& device, const GroupLinks& links) {
  int pages = device.plan().pages;
  for (int shard = 1; shard < device.options().shard.count; ++shard) {
    const auto theirs = group::receive_value<group::Greeting>(*links.steps, shard);
    group::receive_value<std::byte>(*links.packs, shard);
    if (theirs.asynchronous != device.backend().asynchronous() ||
        theirs.page_bytes != device.plan().page_bytes) {
      refuse("shard {} has another kind of device than its leader's {}", shard, device.options().device);
    }
    if (theirs.limits.tokens != device.limits().tokens || theirs.limits.slices != device.limits().slices) {
      refuse("shard {} has other limits for a step than its leader", shard);
    }
    pages = std::min(pages, theirs.pages);
  }
  return pages;
}

}  // namespace

struct Engine::State {
  State(std::shared_ptr<ModelShard> loaded, GroupLinks group_links)
      : device(std::move(loaded)), links(std::move(group_links)) {}

  // The device may still be reading the scheduler's packs.
  ~State() {
    if (links.steps) break_group(*device, links, "the group's leader has stopped");
    try {
      for (; !links.steps && steps_on_device > 0; --steps_on_device) device->backend().collect();
    } catch (const std::exception& error) {
      spdlog::warn("{} failed while stopping: {}", device->options().device, error.what());
    }
    device->wait_for_copies();
  }

  void take_in_adapters() {
    uint64_t copies = device->backend().finished_copies() - earlier_copies;
    if (courier) {
      for (group::PackCourier::Cut& cut : courier->take_cut())
        scheduler->provide_adapter(cut.content, std::move(cut.pack));
      copies = std::min(copies, courier->delivered());
    }
    scheduler->finish_copies(copies);
  }

  void start_copies() {
    for (const PackCopy& copy : scheduler->take_copies()) {
      device->start_copy(copy.pack->tiles, copy.pages);
      if (courier) courier->deliver(copy.pack, copy.pages);
    }
  }

  void tell_followers(const std::vector<std::byte>& message) const {
    for (int shard = 1; shard < device->options().shard.count; ++shard) links.steps->send(shard, message);
  }

  void launch(const kernels::StepPlan& plan) {
    const auto began = std::chrono::steady_clock::now();
    if (links.steps) tell_followers(group::encode_plan(plan));
    device->submit(plan);
    if (plan.awaits_masks()) apply_masks(began);
    ++steps_on_device;
  }

  // The masks depend on the tokens of the step before, which is read while this one's forward pass runs.
  void apply_masks(std::chrono::steady_clock::time_point began) {
    auto deadline = began + kLeastPatience;
    if (steps_on_device > 0) {
      commit_oldest();
      // The guides can begin only now. This step's forward pass should take about as long as the wait for the
      // last one did, so they get half of that.
      const auto now = std::chrono::steady_clock::now();
      deadline = now + std::max<std::chrono::steady_clock::duration>(kLeastPatience, (now - began) / 2);
    }
    const std::vector<kernels::MaskWord> masks = scheduler->make_masks(deadline);
    if (links.steps) tell_followers(group::encode_masks(masks));
    device->backend().apply_masks(masks);
  }

  void commit_oldest() {
    for (int shard = 1; shard < device->options().shard.count; ++shard)
      group::send_value(*links.steps, shard, group::StepOrder::collect);
    --steps_on_device;
    scheduler->commit(device->backend().collect());
  }

  bool cutting() const { return courier && courier->cutting(); }

  std::shared_ptr<ModelShard> device;
  GroupLinks links;  // null without a group
  std::optional<StepScheduler> scheduler;
  std::optional<group::PackCourier> courier;
  int pipeline_depth = 1;
  int steps_on_device = 0;
  uint64_t earlier_copies = 0;  // of the engines that had the device before
  std::chrono::steady_clock::time_point next_audit;
};

Engine::Engine(const Architecture& architecture, const Weights& weights, const EngineOptions& options,
               const BackendFactory& make_backend)
    : Engine(std::make_shared<ModelShard>(architecture, weights, options, make_backend), {}) {}

Engine::Engine(std::shared_ptr<ModelShard> loaded, const GroupLinks& links)
    : state_(std::make_unique<State>(std::move(loaded), links)) {
  const ModelShard& device = *state_->device;
  const EngineOptions& options = device.options();
  const Architecture& model = device.architecture();
  MemoryPlan plan = device.plan();
  if (options.shard.count > 1) {
    if (!links.steps) fail(ErrorKind::internal, "a shard can't serve without its group");
    plan.pages = meet_followers(device, links);
    device.backend().join_group(group::peers_over(links.steps, options.shard));
    state_->courier.emplace(model, options.shard.count, links.packs, host_allocator());
  }
  state_->scheduler.emplace(SchedulerOptions{
      .limits = device.limits(),
      .pages = plan.pages,
      .page_bytes = plan.page_bytes,
      .max_context = plan.cache.longest_in(plan.pages, plan.max_context),
      .vocab = model.shape.vocab,
      .long_rope_after = model.long_rope_after,
      .prefix_cache = options.prefix_cache,
      .cache_windows = model.cache_windows,
      .state_pages = plan.cache.state_pages,
      .costs = options.speculation ? step_costs(model, options.device != "cpu") : StepCosts{}});
  state_->earlier_copies = device.backend().finished_copies();
  state_->pipeline_depth = options.pipeline_depth > 0        ? std::min(options.pipeline_depth, 2)
                           : device.backend().asynchronous() ? 2
                                                             : 1;
}

Engine::~Engine() = default;

EngineEvents Engine::step() {
  State& state = *state_;
  StepScheduler& scheduler = *state.scheduler;

  state.take_in_adapters();
  const std::optional<kernels::StepPlan> plan =
      scheduler.schedule(std::chrono::steady_clock::now() + kLeastPatience);
  state.start_copies();
  if (plan) state.launch(*plan);

  if (state.steps_on_device >= (plan ? state.pipeline_depth : 1)) {
    state.commit_oldest();
  } else if (!plan && (scheduler.copying() || state.cutting())) {
    pause_for_copy();
  } else if (Guide* guide = plan ? nullptr : scheduler.late_guide()) {
    guide->wait(std::chrono::steady_clock::now() + kLeastPatience);
  }

  if (const auto now = std::chrono::steady_clock::now(); !scheduler.busy() && now >= state.next_audit) {
    scheduler.audit_if_idle();
    state.next_audit = now + kAuditInterval;
  }
  return scheduler.take_events();
}

const ModelShard& Engine::device() const { return *state_->device; }

HostAllocator Engine::host_allocator() const {
  return [backend = &state_->device->backend()](size_t bytes) { return backend->allocate_host(bytes); };
}

void Engine::submit(EngineRequest request) { state_->scheduler->submit(std::move(request)); }

void Engine::cancel(RequestId id) { state_->scheduler->cancel(id); }

void Engine::provide_adapter(const std::string& content, std::shared_ptr<const Pack> pack) {
  if (state_->courier) return state_->courier->cut(content, std::move(pack));
  state_->scheduler->provide_adapter(content, std::move(pack));
}

void Engine::decline_adapter(const std::string& content) { state_->scheduler->decline_adapter(content); }

void Engine::fail_adapter(const std::string& content, const Error& error) {
  state_->scheduler->fail_adapter(content, error);
}

void Engine::forget_adapter(const std::string& content) { state_->scheduler->forget_adapter(content); }

std::vector<PageId> Engine::lend_pages(const std::string& content, size_t bytes) {
  if (state_->courier) return {};
  return state_->scheduler->lend_pages(content, bytes);
}

void Engine::mark_landed(const std::string& content, kernels::PackDirectory directory,
                         std::vector<TokenId> invocation) {
  state_->scheduler->mark_landed(content, std::move(directory), std::move(invocation));
}

void Engine::return_pages(const std::string& content) { state_->scheduler->return_pages(content); }

bool Engine::busy() const { return state_->scheduler->busy() || state_->cutting(); }

EngineStats Engine::stats() const { return state_->scheduler->stats(); }

}  // namespace troupe
