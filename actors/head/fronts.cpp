#include "actors/head/fronts.h"

namespace troupe {

void Fronts::peer_lost(const std::string& peer) {
  if (peers_.erase(peer) > 0) await_strays();
}

void Fronts::tick() {
  if (ticks_to_wait_ > 0 && --ticks_to_wait_ > 0) return;
  for (const Task& then : std::exchange(held_back_, {})) then();
  if (!retired_.empty() && !sweeping_) sweep();
}

// A front that doesn't confirm has been lost or paused, after which it checks its names.
void Fronts::announce(const wire::NameChanged& change, Task then) {
  owner_.ask_each(to_each(peers_, wire::ToFront(change)), 30s, [this, then = std::move(then)](const auto&) {
    if (ticks_to_wait_ == 0) return then();
    held_back_.push_back(then);
  });
}

void Fronts::sweep() {
  sweeping_ = true;
  wire::WhichInUse question;
  for (const auto& [content, lease] : retired_) question.contents.hashes.push_back(content);
  auto answered = [=, this, unused = std::exchange(retired_, {})](const auto& answers) mutable {
    sweeping_ = false;
    for (const wire::Answer& answer : answers) {
      const auto* used = std::get_if<wire::Contents>(&answer);
      for (const std::string& content : (used ? *used : question.contents).hashes)
        retired_.insert(unused.extract(content));
    }
    if (!unused.empty()) release_(std::exchange(unused, {}));
  };
  owner_.ask_each(to_each(peers_, wire::ToFront(question)), kQuickAnswer, std::move(answered));
}

}  // namespace troupe
