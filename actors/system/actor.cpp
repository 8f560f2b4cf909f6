#include "actors/system/actor.h"

namespace troupe {

void expect(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(fmt::format("it is not true that {}", invariant));
}

Actor::Actor(Network& network, Threading threading)
    : network(network), mailbox(network.platform().spawn(threading, [this] { end_turn(); })) {}

void Actor::notify(const LostPeer& lost) {
  post([this, lost] { peer_lost(lost); });
}

void Actor::every(Milliseconds period, const Task& task) const {
  after(period, [=, this] {
    every(period, task);
    task();
  });
}

void Actor::ask_each(Questions questions, Milliseconds timeout,
                     std::function<void(std::vector<wire::Answer>&)> done) const {
  const auto answers = std::make_shared<std::vector<wire::Answer>>(questions.size());
  if (questions.empty()) return done(*answers);
  const auto missing = std::make_shared<size_t>(questions.size());
  const auto finish = std::make_shared<decltype(done)>(std::move(done));
  for (size_t i = 0; i < questions.size(); ++i) {
    network.ask(questions[i].first, std::move(questions[i].second), timeout, mailbox,
                [=](wire::Answer& answer) {
                  (*answers)[i] = std::move(answer);
                  if (--*missing == 0) (*finish)(*answers);
                });
  }
}

void Actor::serve(const Sender& sender, const Task& work) const {
  try {
    work();
  } catch (const std::exception& thrown) {
    network.reject(sender, current_failure());
    const bool refusal = dynamic_cast<const Error*>(&thrown) || dynamic_cast<const client::Error*>(&thrown) ||
                         dynamic_cast<const std::bad_alloc*>(&thrown);
    // A process can't mend the loss of a message to itself.
    if (!refusal || (sender.call == 0 && sender.peer == network.self())) throw;
  }
}

}  // namespace troupe
