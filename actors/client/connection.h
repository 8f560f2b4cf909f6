#pragma once

#include "actors/system/network.h"

namespace troupe::client {

// Hands updates to the callbacks of a client's running requests.
class Subscribers : public std::enable_shared_from_this<Subscribers> {
 public:
  Subscribers(Network& network, std::string front)
      : thread(network.platform().start_threads(1)), network_(network), front_(std::move(front)) {}

  uint64_t add(int answers, std::function<void(Update)> on_update);
  void cancel(uint64_t generation);

  // For the network's routes.
  void deliver(wire::ToClient message);
  void lost(const LostPeer& lost);

  // Only on `thread`.
  void dispatch(uint64_t generation, Update update);

  // Runs every callback of the client.
  const std::shared_ptr<Threads> thread;

 private:
  struct Subscriber {
    int unfinished = 0;
    std::function<void(Update)> on_update;
    std::map<int, std::vector<Token>> prompts;  // by choice, while they arrive in parts
  };

  Network& network_;
  const std::string front_;
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Subscriber>> subscribers_;
  uint64_t last_generation_ = 0;
};

// Runs the user's code, whose exception must not end the client's thread.
void run_callback(const Task& callback);
// For a blocking call. Within a callback it would wait for its own thread, so this throws.
void forbid_in_callback();

// A client's link to one front.
class Connection {
 public:
  // Over a network of its own.
  Connection(std::unique_ptr<Platform> platform, const std::vector<Address>& fronts);
  // Within a front node, which routes messages to subscribers().
  explicit Connection(std::shared_ptr<Network> node);
  ~Connection();

  const std::shared_ptr<Subscribers>& subscribers() const { return subscribers_; }
  uint64_t unique_id() const { return network_->unique_id(); }
  void send(wire::ToFront message) { network_->send(front_, std::move(message)); }

  template <class T>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): clang-tidy 14 misses the move in a template
  void ask(wire::ToFront question, Callback<T> done) {
    constexpr std::chrono::hours kLongestDownload{2};
    network_->ask(front_, std::move(question), kLongestDownload, subscribers_->thread,
                  expecting<T>([done = std::move(done)](Result<T> result) {
                    run_callback([&] { done(std::move(result)); });
                  }));
  }

 private:
  std::unique_ptr<Platform> platform_;  // unless it is a node's
  std::shared_ptr<Network> network_;
  std::string front_;
  std::shared_ptr<Subscribers> subscribers_;
};

}  // namespace troupe::client
