#include "runtime/text/jinja/budget.h"

#include "runtime/common/error.h"

namespace troupe::jinja {
namespace {

thread_local Budget* current_budget = nullptr;

}  // namespace

Budget::Budget(size_t max_steps) : max_steps_(max_steps) { current_budget = this; }
Budget::~Budget() { current_budget = nullptr; }

void Budget::spend(size_t steps) {
  if (!current_budget) return;
  Budget& budget = *current_budget;
  if ((budget.steps_ += steps) > budget.max_steps_) refuse("it takes over {} steps", budget.max_steps_);
  if (budget.deadline_.has_passed(steps)) refuse("it takes over {} seconds", kMaxRenderingTime.count());
}

void Budget::check_string(size_t bytes) {
  if (bytes > kMaxStringBytes) refuse("it makes a text of over {} bytes", kMaxStringBytes);
}

void Budget::check_room(size_t bytes) {
  if (current_budget && bytes > kMaxLiveBytes - current_budget->live_bytes_) {
    refuse("it needs over {} bytes of memory", kMaxLiveBytes);
  }
}

Budget::Holding::Holding(size_t bytes) : budget_(current_budget) {
  if (bytes > 0) add(bytes);
}

void Budget::Holding::add(size_t bytes) {
  check_room(bytes);
  spend_on_bytes(bytes);
  bytes_ += bytes;
  if (budget_) budget_->live_bytes_ += bytes;
}

Budget::Holding::~Holding() {
  if (budget_) budget_->live_bytes_ -= bytes_;
}

}  // namespace troupe::jinja
