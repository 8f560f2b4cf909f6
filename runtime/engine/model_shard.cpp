#include "runtime/engine/model_shard.h"

#include <spdlog/spdlog.h>

#include <thread>

#include "runtime/common/error.h"
#include "runtime/engine/devices.h"
#include "runtime/model/decoder.h"

namespace troupe {

ModelShard::ModelShard(Architecture architecture, const Weights& weights, const EngineOptions& options,
                       const BackendFactory& make_backend)
    : architecture_(std::move(architecture)), options_(options) {
  const kernels::BackendOptions setup = backend_options(architecture_, options);
  limits_ = setup.limits;
  backend_ = make_backend ? make_backend(setup) : open_device(options.device, setup);
  plan_ = plan_memory(architecture_, options, backend_->memory());
  if (plan_.page_bytes != backend_->page_bytes()) {
    fail(ErrorKind::internal, "pages of {} bytes were planned for {}, whose back end has {}",
         plan_.page_bytes, options.device, backend_->page_bytes());
  }
  if (const int wanted = options.max_context > 0 ? options.max_context : architecture_.max_context;
      plan_.max_context < wanted) {
    spdlog::warn("the pool of {} holds {} tokens, which lowers the context limit from {}", options.device,
                 plan_.max_context, wanted);
  }
  decoder_ =
      std::make_unique<Decoder>(architecture_, shard_model(architecture_, options.shard), weights, *backend_);
  backend_->create_pool(plan_.pages);
}

ModelShard::~ModelShard() = default;

void ModelShard::submit(const kernels::StepPlan& plan) {
  backend_->submit(plan, [&] { decoder_->forward(); });
}

uint64_t ModelShard::start_copy(std::span<const std::byte> tiles, std::span<const kernels::PageId> pages) {
  // A shard's part may need fewer pages than its leader's.
  backend_->start_copy(tiles, pages.first((tiles.size() + plan_.page_bytes - 1) / plan_.page_bytes));
  adapter_bytes_copied_ += tiles.size();
  return ++copies_started_;
}

void ModelShard::wait_for_copies() noexcept try {
  while (backend_->finished_copies() < copies_started_) pause_for_copy();
} catch (const std::exception& error) {
  spdlog::warn("{} failed while copying: {}", options_.device, error.what());
}

void pause_for_copy() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

}  // namespace troupe
