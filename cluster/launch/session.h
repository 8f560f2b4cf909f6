#pragma once

// What the commands that start nodes have in common.

#include <functional>
#include <future>
#include <vector>

#include "cluster/host/process.h"
#include "cluster/host/state_dir.h"
#include "troupe/client.h"

namespace troupe {

// Calls `start`, one command at a time for each state folder. Unless `detach` is set it then shows the
// nodes' logs while `runs`, and on a signal calls `stop`; if it is killed, the supervisor stops the nodes.
struct Session {
  StateDir state;
  bool detach = false;
  std::function<void()> start;
  std::function<bool()> runs;
  std::function<void()> stop;

  void run() const;
};

// Waits for a client's call, but not past a signal.
void await_call(const std::function<void(client::Callback<client::Done>)>& call);
// The same for a drain, which is ordered again if the head restarts meanwhile.
// `listed` says that the cluster's record has the node, so a restarted head that doesn't know it is no error.
void await_drain(const client::Client& client, const std::string& node, bool listed);

// Calls `work` for all items at once, waits for all, and throws the first failure.
template <class Item, class Work>
void for_all_at_once(std::vector<Item>& items, Work work) {
  std::vector<std::future<void>> running;
  running.reserve(items.size());
  for (Item& item : items) running.push_back(std::async(std::launch::async, [&] { work(item); }));
  for (auto& one : running) one.get();
}

}  // namespace troupe
