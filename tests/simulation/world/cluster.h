#pragma once

// The real actors, store and engines of a cluster, in a simulated world.

#include <spdlog/logger.h>

#include "actors/node/cast.h"
#include "tests/simulation/world/etcd.h"
#include "tests/simulation/world/toy_model.h"
#include "tests/support/files.h"

namespace troupe::simulation {

// A request and what has come of it. Each token is checked as it arrives.
struct Answer {
  client::Request request;
  client::Generation generation;
  Instant began;
  std::string fingerprint;                                // once it has started
  std::map<int, std::vector<client::TokenId>> sequences;  // by choice, with the prompt
  std::map<int, uint64_t> seeds;
  int finished = 0;
  std::optional<client::Failure> failure;
  bool over = false;
  std::function<void(const Answer&)> on_start;
  std::function<void(const Answer&)> on_end;
};

class Cluster {
 public:
  struct Host {
    NodeSettings settings;
    ProcessRef process;
    ProcessRef elected;  // of the head that it runs, or last ran, with etcd
    std::shared_ptr<HostMemory> memory;
    std::unique_ptr<Cast> cast;  // null while it is dead
    bool ready = false;
  };

  // Only one may exist at a time.
  explicit Cluster(uint64_t seed, Milliseconds peer_timeout = 2s);
  ~Cluster();

  // The node named "head" is the head. The result may be changed until the node starts.
  NodeSettings& plan(const std::string& name, bool front, int workers = 1, int pages = 64);
  // After all are planned: these may lead, through etcd. "head" is the first.
  void plan_heads(const std::vector<std::string>& names, int64_t log_bytes = 0);
  // The world runs on while each device loads, so only a test itself may give that a time.
  void start(const std::string& name, Duration load_time = 0s);
  void kill(const std::string& name);
  void erase_disk(const std::string& name);
  // Those that believe that they lead.
  std::vector<std::string> leaders() const;
  void freeze(const std::string& name, Duration time);
  // Starts those that don't run, and waits until all serve.
  void start_all();

  // In a process of its own, which lives as long as the client's last copy.
  client::Client connect(const std::string& front);
  std::shared_ptr<Answer> generate(const client::Client& client, client::Request request);

  // Each runs the world until it has its result.
  template <class T>
  Result<T> await(const std::function<void(Callback<T>)>& call) {
    const auto result = std::make_shared<std::optional<Result<T>>>();
    call([result](Result<T> given) { result->emplace(std::move(given)); });
    require(world.run_until([&] { return result->has_value(); }, kPatience), "a call got no answer");
    return result->value_or(Failure{});
  }
  const Answer& await(const std::shared_ptr<Answer>& answer);
  client::Status status(const client::Client& client);
  void put(const client::Client& client, const std::string& name, int toy_adapter);

  static constexpr Duration kPatience = 5min;

  World world;
  Cables cables;
  SimulatedEtcd etcd{world, cables};
  const test::TempFolder folder;
  std::map<std::string, Host> hosts;
  // Is asked about each action of SQLite's authorizer, with its first argument.
  std::function<bool(int action, std::string_view subject)> catalogue_fails;
  std::function<void(const std::string& node)> on_stop;  // it has been drained, and has ended

 private:
  const Milliseconds peer_timeout_;
  const std::shared_ptr<spdlog::logger> usual_logger_;
};

client::Request toy_request(const std::string& model, int prompt_tokens, int max_tokens);

}  // namespace troupe::simulation
