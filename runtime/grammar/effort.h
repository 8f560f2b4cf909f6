#pragma once
// A bound on the work, and so on the memory, that one request's schemas and patterns may take.

#include <cstdint>
#include <optional>

namespace troupe::grammar {

// While it lives, spend() on its thread counts against it. When it ends, its steps are charged to the Effort
// around it, if there is one.
class Effort {
 public:
  explicit Effort(int64_t steps = 50'000'000);
  ~Effort();
  Effort(const Effort&) = delete;

 private:
  int64_t steps_;
  std::optional<int64_t> outer_;
};

// A step is about ten nanoseconds and a few bytes. Refuses once there have been too many.
void spend(int64_t steps);

// One level of recursion. Refuses one too many.
class Descent {
 public:
  Descent();
  ~Descent();
  Descent(const Descent&) = delete;
};

}  // namespace troupe::grammar
