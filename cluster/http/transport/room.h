#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "runtime/policy/share.h"

namespace troupe::http {

// Bounds something that a front's clients hold, such as memory or connections. A tenant may fill it, but once
// it is full, the one that holds the most for its weight loses a claim to one that holds less. Any thread may
// use it.
class Room {
 public:
  // Claims of up to `small` are not counted, so that those who fill the room can't shut out ordinary
  // requests.
  explicit Room(size_t limit, size_t small = 0) : limit_(limit), small_(small) {}

  void set_limit(size_t limit) { limit_ = limit; }
  size_t limit() const { return limit_; }
  size_t used() const;

  // One client's part. Only one thread at a time may use it.
  class Claim {
   public:
    explicit Claim(std::shared_ptr<Room> room) : room_(std::move(room)) {}
    Claim(const Claim&) = delete;
    ~Claim() { release(); }

    size_t amount() const { return amount_; }
    // Whose it is from now on. `on_loss` is called on any thread, and must not block. The holder then lets
    // go.
    void assign(const Share& share, std::function<void()> on_loss);
    // False, with nothing changed, if there is no room, or the claim has been lost.
    [[nodiscard]] bool resize(size_t amount);
    // After which it may be used again, even if it was lost.
    void release();

    // Of a tenant's claims, the one with the highest goes first, and then the largest.
    std::atomic<int64_t> expendability = 0;

   private:
    friend Room;
    const std::shared_ptr<Room> room_;
    size_t amount_ = 0;
    // The room's lock guards these while the amount is not small.
    Share share_;
    std::function<void()> on_loss_;
    size_t counted_ = 0;
    bool lost_ = false;
  };

 private:
  struct Holder {
    size_t amount = 0;
    double weight = 1;
    std::set<Claim*> claims;
  };

  void count(Claim& claim, size_t amount);
  Claim* victim_for(const Claim& claim, size_t more);

  std::atomic<size_t> limit_;
  const size_t small_;
  mutable std::mutex mutex_;
  size_t used_ = 0;
  std::map<std::string, Holder> holders_;  // by tenant
};

// For bodies, answers and unread replies.
inline constexpr size_t kUsualMemoryLimit = size_t{2} << 30;
inline constexpr size_t kSmallBytes = 256 << 10;

}  // namespace troupe::http
