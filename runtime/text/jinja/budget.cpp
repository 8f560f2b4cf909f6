#include "runtime/text/jinja/budget.h"

#include "runtime/common/error.h"

namespace troupe::jinja {
namespace {

thread_local Budget* current_budget = nullptr;

}  // namespace

Budget::Budget() { current_budget = this; }
Budget::~Budget() { current_budget = nullptr; }

void Budget::spend(size_t steps) {
  if (current_budget && (current_budget->steps_ += steps) > kMaxSteps)
    refuse("it takes over {} steps", kMaxSteps);
}

void Budget::check_string(size_t bytes) {
  if (bytes > kMaxStringBytes) refuse("it makes a text of over {} bytes", kMaxStringBytes);
}

void Budget::check_room(size_t bytes) {
  if (current_budget && bytes > kMaxLiveBytes - current_budget->live_bytes_) {
    refuse("it needs over {} bytes of memory", kMaxLiveBytes);
  }
}

Budget::Holding::Holding(size_t bytes) : budget_(current_budget), bytes_(bytes) {
  check_room(bytes);
  spend_on_bytes(bytes);
  if (budget_) budget_->live_bytes_ += bytes;
}

Budget::Holding::~Holding() {
  if (budget_) budget_->live_bytes_ -= bytes_;
}

}  // namespace troupe::jinja
