#include "runtime/engine/landing.h"

#include <future>

namespace troupe {
namespace {

// The engine answers between steps. A transfer's ticket must outlast the wait.
constexpr auto kLendingTime = std::chrono::seconds(2);

}  // namespace

Landing::Landing(std::shared_ptr<EngineThread> engine, std::string content, size_t bytes)
    : engine_(std::move(engine)), content_(std::move(content)) {
  const auto answer = std::make_shared<std::promise<std::vector<kernels::PageId>>>();
  auto pages = answer->get_future();
  engine_->post([answer, content = content_, bytes](Engine& lender) {
    answer->set_value(lender.lend_pages(content, bytes));
  });
  if (pages.wait_for(kLendingTime) != std::future_status::ready) return;

  const size_t page_bytes = engine_->device().plan().page_bytes;
  for (const kernels::PageId page : pages.get()) {
    const std::span run(pool().data() + page * page_bytes, std::min(bytes, page_bytes));
    bytes -= run.size();
    if (!runs_.empty() && runs_.back().data() + runs_.back().size() == run.data()) {
      runs_.back() = {runs_.back().data(), runs_.back().size() + run.size()};
    } else {
      runs_.push_back(run);
    }
  }
}

// The pages are returned even if none came, since the engine may have lent them after the wait ended.
Landing::~Landing() {
  engine_->post([content = content_](Engine& lender) { lender.return_pages(content); });
}

void Landing::confirm(uint64_t checksum, kernels::PackDirectory directory, std::vector<TokenId> invocation) {
  if (pool().checksum(runs_) != checksum)
    fail(ErrorKind::unavailable, "the adapter reached the pool damaged: its checksum is wrong");
  engine_->post([content = content_, directory = std::move(directory), invocation = std::move(invocation)](
                    Engine& lender) { lender.mark_landed(content, directory, invocation); });
}

}  // namespace troupe
