#pragma once

#include <spdlog/spdlog.h>

#include <algorithm>

#include "actors/protocol/local.h"
#include "actors/system/network.h"

namespace troupe {

using namespace std::chrono_literals;

// For a question that needs no work but a look-up.
inline constexpr Milliseconds kQuickAnswer = 5s;
// For one that may need a download.
inline constexpr Milliseconds kSlowAnswer = 1h;

// The base of every actor's logic. `Self` has an on(sender, message) for each alternative of `Message`, and
// may have a start(). What an on() throws is the answer to its message. Every callback runs in the actor.
template <class Self, class Message>
class Actor : public Behavior<Message> {
 public:
  template <Threading kThreading = Threading::shared, class... Arguments>
  static ActorRef<Message> spawn(Network& network, Arguments&&... arguments) {
    auto logic = std::make_unique<Self>(network, std::forward<Arguments>(arguments)...);
    Self* const self = logic.get();
    ActorRef<Message> inbox = network.system().spawn<Message>(std::move(logic), kThreading);
    self->inbox_ = inbox;
    inbox->post([self] { self->start(); });
    return inbox;
  }

  void start() {}

  void receive(const Sender& from, Message message) final {
    try {
      unpack(from, message);
    } catch (...) {
      if (from.call == 0) throw;
      network_.answer(from, current_failure());
    }
  }

 protected:
  using Clock = std::chrono::steady_clock;

  explicit Actor(Network& network) : network_(network) {}

  template <class Variant>
  void unpack(const Sender& from, Variant& message) {
    std::visit([&](auto& chosen) { static_cast<Self*>(this)->on(from, std::move(chosen)); }, message);
  }

  template <class T>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): clang-tidy 14 misses the move in a template
  void ask(const std::string& peer, wire::Body question, Milliseconds timeout, Callback<T> done) {
    network_.ask(peer, std::move(question), timeout, inbox_, expecting(std::move(done)));
  }

  // Asks several at once. The results are in the order of the questions.
  template <class T>
  void ask_each(std::vector<std::pair<std::string, wire::Body>> questions, Milliseconds timeout,
                std::function<void(std::vector<Result<T>>&)> done) {
    auto results = std::make_shared<std::vector<Result<T>>>(questions.size(), Failure{});
    if (questions.empty()) return done(*results);
    const auto missing = std::make_shared<size_t>(questions.size());
    for (size_t i = 0; i < questions.size(); ++i) {
      ask<T>(questions[i].first, std::move(questions[i].second), timeout, [=](Result<T> result) {
        (*results)[i] = std::move(result);
        if (--*missing == 0) done(*results);
      });
    }
  }

  // A callback for another thread, which brings its result here.
  template <class T>
  Callback<T> here(Callback<T> done) {
    return [inbox = inbox_, done = std::move(done)](Result<T> result) {
      inbox->post([done, result = std::move(result)]() mutable { done(std::move(result)); });
    };
  }

  // Runs `work`, which may block, in the pool.
  template <class T>
  void offload(ThreadPool& pool, std::function<T()> work, Callback<T> done) {
    pool.post([work = std::move(work), done = here(std::move(done))] { done(attempt(work)); });
  }

  // A callback that answers with its result.
  template <class T>
  Callback<T> answering(const Sender& asker) {
    return [this, asker](Result<T> result) {
      if (!result.ok()) return network_.answer(asker, result.failure());
      network_.answer(asker, std::move(result.value()));
    };
  }

  // A callback that goes on with its value, and answers with any failure on the way.
  template <class T>
  Callback<T> on_behalf_of(const Sender& asker, std::function<void(T&)> next) {
    return [this, asker, next = std::move(next)](Result<T> result) {
      try {
        next(result.value());
      } catch (...) {
        network_.answer(asker, current_failure());
      }
    };
  }

  void every(Milliseconds period, const Task& task) {
    inbox_->post_after(period, [=, this] {
      every(period, task);
      task();
    });
  }

  Network& network_;
  ActorRef<Message> inbox_;
};

}  // namespace troupe
