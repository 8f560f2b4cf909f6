#include "runtime/grammar/effort.h"

#include <utility>

#include "runtime/common/error.h"

namespace troupe::grammar {
namespace {

constexpr int kMaxDescents = 256;

thread_local std::optional<int64_t> steps_left;
thread_local int descents = 0;

}  // namespace

Effort::Effort(int64_t steps) : steps_(steps), outer_(std::exchange(steps_left, steps)) {}

Effort::~Effort() {
  if (outer_) *outer_ -= steps_ - steps_left.value_or(0);
  steps_left = outer_;
}

void spend(int64_t steps) {
  if (steps_left && (*steps_left -= steps) < 0) refuse("it is too complex to turn into a grammar");
}

Descent::Descent() {
  if (descents == kMaxDescents) refuse("it nests deeper than {} levels", kMaxDescents);
  ++descents;
}

Descent::~Descent() { --descents; }

}  // namespace troupe::grammar
