#include "cluster/launch/session.h"

#include <spdlog/spdlog.h>

#include "cluster/host/logs.h"
#include "cluster/host/supervisor.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

Descriptor await_turn(const StateDir& state) {
  create_folders_durably(state.root());
  for (bool told = false;; told = true, nap(50ms)) {
    if (Descriptor lock = try_lock_file(state.change_lock())) return lock;
    if (!told) spdlog::info("waiting for another command that is changing this cluster");
    throw_if_stop_requested();
  }
}

// Marks the nodes as those of a command in the foreground, for as long as this object lives.
class Ownership {
 public:
  Ownership(const StateDir& state, bool wanted) : file_(state.owner_lock()) {
    if (lock_holder(file_)) return;
    std::filesystem::remove(file_);
    if (wanted) lock_ = try_lock_file(file_);
  }
  ~Ownership() {
    std::error_code ignored;
    if (lock_) std::filesystem::remove(file_, ignored);
  }

 private:
  std::filesystem::path file_;
  Descriptor lock_;
};

}  // namespace

void Session::run() const {
  catch_stop_signals();
  Descriptor turn = await_turn(state);
  const Ownership ownership(state, !detach);
  try {
    start();
  } catch (const std::exception&) {
    if (detach || !stop_requested()) throw;
  }
  turn = Descriptor();
  if (detach) return;

  LogFollower logs(state);
  for (; !stop_requested(); nap(100ms)) {
    logs.show_news();
    if (lock_holder(state.change_lock())) continue;
    if (!runs()) return;
    if (!lock_holder(state.supervisor_lock()) && !state.wanted_nodes().empty()) wake_supervisor(state);
  }
  stop_requested() = false;
  stop();
}

void await_call(const std::function<void(client::Callback<client::Done>)>& call) {
  const auto promise = std::make_shared<std::promise<client::Result<client::Done>>>();
  auto result = promise->get_future();
  call([promise](client::Result<client::Done> outcome) { promise->set_value(std::move(outcome)); });
  while (result.wait_for(50ms) != std::future_status::ready) throw_if_stop_requested();
  result.get().value();
}

void await_drain(const client::Client& client, const std::string& node, bool listed) {
  constexpr int kTries = 120;
  for (int tries = 1;; ++tries, nap(250ms)) {
    try {
      return await_call([&](auto done) { client.drain(node, std::move(done)); });
    } catch (const client::Error& error) {
      const client::FailureKind kind = error.failure().kind;
      if (kind == client::FailureKind::not_found && listed && tries > 1)
        return spdlog::warn("node {} left while the head was away, so its drain is not confirmed", node);
      if (kind != client::FailureKind::unavailable || tries == kTries) throw;
    }
    throw_if_stop_requested();
  }
}

}  // namespace troupe
