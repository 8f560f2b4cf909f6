#include "actors/node/node.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <set>

#include "actors/front/front.h"
#include "actors/head/adapter_store.h"
#include "actors/head/scheduler.h"
#include "actors/node/agent.h"
#include "actors/node/cast.h"
#include "actors/node/identity.h"
#include "actors/worker/adapter_cache.h"
#include "actors/worker/direct_fetch.h"
#include "actors/worker/worker.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

size_t default_cache_bytes() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 4;
}

int count_gpus(const std::vector<EngineOptions>& workers) {
  std::set<std::string> devices;
  for (const EngineOptions& worker : workers) devices.insert(worker.device);
  return static_cast<int>(devices.size() - devices.count("cpu"));
}

}  // namespace

struct Node::Parts {
  explicit Parts(NodeSettings given) : settings(std::move(given)) {
    settings.front |= settings.head.has_value();
    const int threads = static_cast<int>(std::clamp(std::thread::hardware_concurrency() / 4, 2U, 8U));
    network = std::make_shared<Network>(
        NetworkOptions{settings.head ? wire::kHead : unique_peer_name(settings.name), settings.credentials,
                       settings.peer_timeout, threads});
  }

  ~Parts() {
    if (transfers) transfers->close();
    cast.for_each([](auto& actor) { actor.quit(); });
    cast = {};
    network->close();
  }

  void start() {
    port = network->system().listen({settings.host, settings.port});
    transfers.emplace(TransferOptions{
        .host = settings.host, .port = settings.transfer_port, .gpus = count_gpus(settings.workers)});
    const Architecture architecture = read_architecture(settings.model_folder, settings.quantization);
    wire::Member member{settings.name,   network->self(),           {settings.host, port},
                        getpid(),        wire::NodeState::starting, settings.front,
                        settings.standby};

    std::shared_ptr<const Weights> weights;
    if (!settings.workers.empty()) {
      weights = settings.random_weights ? random_weights(architecture, 0)
                                        : open_checkpoint(settings.model_folder, architecture);
    }
    const wire::Identity identity = identify(settings.model_folder, architecture, weights.get());
    if (settings.front) start_front(architecture, identity);
    if (weights) member.workers = start_workers(architecture, weights);

    AgentSettings agent{member,
                        identity,
                        settings.head_address,
                        [this](bool now) { set_ready(now, std::nullopt); },
                        [this](const Failure& failure) { set_ready(false, failure); },
                        settings.on_stop,
                        settings.devices_elsewhere};
    cast.agent = spawn_agent(*network, std::move(agent));
    set_routes();
    network->send(network->self(), wire::ToAgent(wire::Begin{}));
  }

  void start_front(const Architecture& architecture, const wire::Identity& identity) {
    const auto text = std::make_shared<const ModelText>(read_text_files(settings.model_folder));
    if (const auto& head = settings.head) {
      ImporterOptions imports{.adapter_dirs = head->adapter_dirs, .scratch = head->store_folder / "incoming"};
      imports.model = settings.model_source;
      imports.adapter_dirs_setting = head->adapter_dirs_setting;
      auto library = std::make_unique<Library>(head->store_folder, architecture, *text, std::move(imports));
      cast.store = spawn_adapter_store(*network, *transfers, std::move(library), settings.model_name);
      cast.scheduler = spawn_scheduler(*network, identity, head->autoscaling);
    }
    const client::ModelInfo base{.name = settings.model_name,
                                 .base = settings.model_name,
                                 .family = architecture.family,
                                 .max_context = architecture.max_context,
                                 .vocab = architecture.shape.vocab};
    cast.front = spawn_front(*network, *transfers, {base, text, identity.version});
    connection = std::make_shared<client::Connection>(network);
    cast.client = connection->subscribers();
  }

  std::vector<wire::WorkerCard> start_workers(const Architecture& architecture,
                                              const std::shared_ptr<const Weights>& weights) {
    std::vector<wire::WorkerCard> cards;
    for (const EngineOptions& options : settings.workers) {
      const int slot = static_cast<int>(cards.size());
      const std::string group = options.shard.count > 1 ? settings.groups.at(slot) : "";
      const auto device = std::make_shared<ModelShard>(architecture, *weights, options);
      cards.push_back({device->plan().max_context, device->limits().slices, device->plan().tokens(), group,
                       options.shard.index, options.shard.count});
      if (!cast.cache) {
        const auto allocate = [device](size_t bytes) { return device->backend().allocate_host(bytes); };
        const size_t budget = settings.host_cache_bytes ? settings.host_cache_bytes : default_cache_bytes();
        cast.cache = spawn_adapter_cache(*network, *transfers, {budget, architecture, weights, allocate});
      }
      cast.workers.push_back(spawn_worker(
          *network, {slot, device, group, settings.host, cast.cache, lands_directly(*device, *transfers),
                     settings.step_timeout, [this](const std::string& cause) { report_failure(cause); }}));
    }
    return cards;
  }

  void set_routes() {
    const auto deliver = [cast = cast](const Sender& from, wire::Body body) {
      std::visit([&](auto& message) { cast.deliver(from, message); }, body);
    };
    network->set_routes({deliver, [cast = cast, this](const LostPeer& lost) {
                           if (lost.was_reached) transfers->abort(lost.peer);
                           if (cast.client) cast.client->lost(lost);
                           if (lost.peer != network->self())
                             cast.for_each([&](auto& actor) { actor.notify(lost); });
                         }});
  }

  void set_ready(bool now, std::optional<Failure> refused) {
    std::unique_lock lock(mutex);
    const bool rejoining = was_ready;
    was_ready |= ready = now;
    refusal = refused;
    changed.notify_all();
    lock.unlock();
    if (refused && rejoining) report_failure(refused->message);
  }

  void report_failure(const std::string& cause) {
    if (failed.exchange(true)) return;
    spdlog::critical("node {} can't go on: {}", settings.name, cause);
    if (settings.on_failure) settings.on_failure(cause);
  }

  wire::Answer ask_agent(wire::ToAgent question) const {
    std::promise<wire::Answer> answer;
    const auto thread = std::make_shared<ThreadPool>(1);
    network->ask(network->self(), std::move(question), 5s, thread,
                 [&](wire::Answer& given) { answer.set_value(std::move(given)); });
    wire::Answer given = answer.get_future().get();
    thread->finish();
    return given;
  }

  NodeSettings settings;
  std::shared_ptr<Network> network;
  std::optional<Transfers> transfers;
  int port = 0;
  Cast cast;
  std::shared_ptr<client::Connection> connection;
  std::atomic<bool> failed = false;

  std::mutex mutex;  // guards the rest
  std::condition_variable changed;
  bool ready = false;
  bool was_ready = false;
  std::optional<Failure> refusal;
};

Node::Node(NodeSettings settings) : parts_(std::make_unique<Parts>(std::move(settings))) { parts_->start(); }

Node::~Node() = default;

int Node::port() const { return parts_->port; }

bool Node::wait_until_ready(std::chrono::milliseconds timeout) const {
  std::unique_lock lock(parts_->mutex);
  parts_->changed.wait_for(lock, timeout, [&] { return parts_->ready || parts_->refusal; });
  if (parts_->refusal) throw to_error(*parts_->refusal);
  return parts_->ready;
}

client::Client Node::client() const {
  if (!parts_->connection) refuse("node '{}' is not a front", parts_->settings.name);
  return client::Client(parts_->connection);
}

void Node::finish_requests(std::chrono::milliseconds grace) {
  const auto deadline = std::chrono::steady_clock::now() + grace;
  parts_->ask_agent(wire::Leave{});
  for (;;) {
    const wire::Answer left = parts_->ask_agent(wire::Settle{.hand_over = true});
    const int* count = std::get_if<int>(&left);
    if ((count && *count == 0) || std::chrono::steady_clock::now() >= deadline) return;
    std::this_thread::sleep_for(50ms);
  }
}

}  // namespace troupe
