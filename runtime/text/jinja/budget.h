#pragma once

#include <cstddef>

#include "runtime/text/deadline/deadline.h"

namespace troupe::jinja {

// A backstop for operations that take longer than the steps that they are charged.
inline constexpr std::chrono::seconds kMaxRenderingTime{5};
inline constexpr size_t kMaxLiveBytes = 256 << 20;
inline constexpr size_t kMaxStringBytes = 32 << 20;
inline constexpr int kMaxValueDepth = 100;

// What one rendering may cost. While it lives, all work on values on this thread is charged to it, so that
// no operation can forget to ask. It must outlive the values that are made under it.
class Budget {
 public:
  explicit Budget(size_t max_steps);
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  static void spend(size_t steps = 1);
  // For work that looks at each character in turn.
  static void spend_on_characters(size_t bytes) { spend(1 + bytes / 4); }
  // For work at the speed of a copy.
  static void spend_on_bytes(size_t bytes) { spend(1 + bytes / 128); }
  // Refuse a size before it is allocated.
  static void check_string(size_t bytes);
  static void check_room(size_t bytes);

  // Memory that counts for as long as this object lives.
  class Holding {
   public:
    explicit Holding(size_t bytes = 0);
    ~Holding();
    Holding(const Holding&) = delete;
    Holding& operator=(const Holding&) = delete;

    void add(size_t bytes);
    size_t bytes() const { return bytes_; }

   private:
    Budget* budget_;
    size_t bytes_ = 0;
  };

 private:
  size_t max_steps_;
  CpuDeadline deadline_{kMaxRenderingTime};
  size_t steps_ = 0;
  size_t live_bytes_ = 0;
};

}  // namespace troupe::jinja
