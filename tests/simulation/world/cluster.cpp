#include "tests/simulation/world/cluster.h"

#include <spdlog/details/null_mutex.h>
#include <spdlog/sinks/base_sink.h>
#include <sqlite3.h>

namespace troupe::simulation {
namespace {

// SQLite gives an extension no argument of ours.
Cluster* present_cluster = nullptr;

int authorize(void*, int action, const char* subject, const char*, const char*, const char*) {
  const bool fails = present_cluster && present_cluster->catalogue_fails &&
                     present_cluster->catalogue_fails(action, subject ? subject : "");
  return fails ? SQLITE_DENY : SQLITE_OK;
}

int watch_catalogue(sqlite3* database, char**, const sqlite3_api_routines*) {
  return sqlite3_set_authorizer(database, authorize, nullptr);
}

class HistorySink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  explicit HistorySink(World& world) : world_(world) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    world_.note({message.payload.data(), message.payload.size()});
  }
  void flush_() override {}

  World& world_;
};

void take_update(Answer& answer, const client::Update& update) {
  const std::string& id = answer.request.id;
  require(!answer.over, "{} had an update after its last", id);
  if (update.start) {
    const bool first = answer.fingerprint.empty();
    require(first || answer.fingerprint == update.start->fingerprint, "{} has answers of two versions", id);
    require(!answer.seeds.contains(update.choice), "{} started twice", id);
    answer.fingerprint = update.start->fingerprint;
    answer.sequences[update.choice] = update.start->prompt_token_ids;
    answer.seeds[update.choice] = update.start->seed;
    if (first && answer.on_start) answer.on_start(answer);
  }
  for (const client::Token& token : update.tokens) {
    std::vector<client::TokenId>& sequence = answer.sequences.at(update.choice);
    require(token.piece.id == next_toy_token(answer.fingerprint, answer.seeds.at(update.choice), sequence),
            "{} has a wrong token at position {}", id, sequence.size());
    sequence.push_back(token.piece.id);
  }
  if (update.finish) {
    const auto generated = answer.sequences.at(update.choice).size() - answer.request.prompt.token_ids.size();
    require(answer.request.max_tokens == generated, "{} ended after {} tokens", id, generated);
    ++answer.finished;
  }
  answer.failure = update.failure;
  answer.over = update.last;
  require(update.last == (update.failure || answer.finished == answer.request.n), "{} ended wrongly", id);
  if (answer.over && answer.on_end) answer.on_end(answer);
}

}  // namespace

Cluster::Cluster(uint64_t seed, Milliseconds peer_timeout)
    : world(seed),
      cables(world, peer_timeout),
      folder("/dev/shm"),  // each change of the store waits for its disk
      peer_timeout_(peer_timeout),
      usual_logger_(spdlog::default_logger()) {
  present_cluster = this;
  sqlite3_auto_extension(reinterpret_cast<void (*)()>(watch_catalogue));
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("history", std::make_shared<HistorySink>(world)));
}

Cluster::~Cluster() {
  catalogue_fails = nullptr;
  for (auto& [name, host] : hosts) host.cast.reset();
  world.end();
  spdlog::set_default_logger(usual_logger_);
  present_cluster = nullptr;
}

NodeSettings& Cluster::plan(const std::string& name, bool front, int workers, int pages) {
  NodeSettings& node = hosts[name].settings = {
      .name = name, .host = name, .head_addresses = {{"head"}}, .front = front, .model_name = "base"};
  if (name == "head") node.head = HeadSettings{folder.path() / "store"};
  node.workers.assign(workers, {.pool_bytes = pages * kToyPageBytes});
  node.host_cache_bytes = 4 << 20;
  node.peer_timeout = peer_timeout_;
  node.on_failure = [name](const std::string& cause) { throw Finding(name + " failed: " + cause); };
  return node;
}

void Cluster::plan_heads(const std::vector<std::string>& names, int64_t log_bytes) {
  std::vector<client::Address> addresses;
  for (const std::string& name : names) {
    addresses.push_back({name, 1});
    hosts.at(name).settings.head = {
        .store_folder = folder.path() / (name == "head" ? "store" : name),
        .election = ElectionSettings{nullptr, addresses.back(), name == "head", log_bytes}};
  }
  for (auto& [name, host] : hosts) host.settings.head_addresses = addresses;
}

void Cluster::start(const std::string& name, Duration load_time) {
  Host& host = hosts.at(name);
  if (host.cast) return;
  world.note("starts " + name);
  host.process = world.start_process(name);
  host.memory = std::make_shared<HostMemory>();
  NodeSettings settings = host.settings;
  if (settings.head && settings.head->election) settings.head->election->etcd = etcd.client_of(host.process);
  const Task end = [this, name, process = host.process] {
    if (!process->alive) return;
    kill(name);
    if (on_stop) on_stop(name);
  };
  settings.on_stop = [this, end] { world.after(1ms, end); };
  const auto on_ready = [&host](Result<bool> ready) { host.ready = ready.value(); };
  const auto load = [&](const kernels::BackendOptions&) {
    if (load_time > 0s) world.run_for(load_time);
    return make_toy_backend(host.memory);
  };

  // A head that can't open its store doesn't start.
  auto faults = std::exchange(catalogue_fails, nullptr);
  const auto start_platform = [this, &host] {
    if (!host.process->gateway) return platform_of(world, cables, host.process);
    return platform_of(world, cables, host.elected = world.start_process(host.process->host));
  };
  host.cast = std::make_unique<Cast>(settings, start_platform);
  host.cast->start(cables.transfers_of(host.process), toy_model(), load, on_ready);
  catalogue_fails = std::move(faults);
}

void Cluster::kill(const std::string& name) {
  Host& host = hosts.at(name);
  world.note("ends " + name);
  host.process->alive = false;
  if (host.elected) host.elected->alive = false;
  host.cast.reset();
  host.ready = false;
}

void Cluster::erase_disk(const std::string& name) {
  world.note("erases the disk of " + name);
  std::filesystem::remove_all(hosts.at(name).settings.head.value_or(HeadSettings{}).store_folder);
}

std::vector<std::string> Cluster::leaders() const {
  std::vector<std::string> names;
  for (const auto& [name, host] : hosts) {
    if (host.cast && host.cast->leads()) names.push_back(name);
  }
  return names;
}

void Cluster::freeze(const std::string& name, Duration time) {
  world.note(fmt::format("freezes {} for {:.3f} s", name, Seconds(time).count()));
  Instant& until = hosts.at(name).process->frozen_until;
  until = std::max(until, world.now() + time);
  if (const ProcessRef& elected = hosts.at(name).elected) elected->frozen_until = until;
}

void Cluster::start_all() {
  start("head");
  for (const auto& [name, host] : hosts) start(name);
  for (const auto& entry : hosts)
    require(world.run_until([&] { return entry.second.ready; }, kPatience), "{} is not ready", entry.first);
  world.run_for(200ms);
}

client::Client Cluster::connect(const std::string& front) {
  return client::Client(std::make_shared<client::Connection>(
      platform_of(world, cables, world.start_process("client")), std::vector<client::Address>{{front}}));
}

std::shared_ptr<Answer> Cluster::generate(const client::Client& client, client::Request request) {
  auto answer = std::make_shared<Answer>(Answer{.request = request, .began = world.now()});
  // The client would log what its callback throws.
  answer->generation = client.generate(std::move(request), [this, answer](client::Update update) {
    world.after(0s, [answer, update = std::move(update)] { take_update(*answer, update); });
  });
  return answer;
}

const Answer& Cluster::await(const std::shared_ptr<Answer>& answer) {
  require(world.run_until([&] { return answer->over; }, kPatience), "a request never ended");
  return *answer;
}

client::Status Cluster::status(const client::Client& client) {
  return await<client::Status>([&](auto done) { client.status({}, done); }).value();
}

void Cluster::put(const client::Client& client, const std::string& name, int toy) {
  const client::NewAdapter adapter{.name = name, .source = toy_adapter(toy).folder, .replace = true};
  await<client::Adapter>([&](auto done) { client.add_adapter(adapter, done); }).value();
}

client::Request toy_request(const std::string& model, int prompt_tokens, int max_tokens) {
  client::Request request{.model = {model}, .max_tokens = max_tokens, .ignore_eos = true};
  request.prompt.token_ids.resize(prompt_tokens);
  for (int i = 0; i < prompt_tokens; ++i) request.prompt.token_ids[i] = 1 + i % 300;
  return request;
}

}  // namespace troupe::simulation
