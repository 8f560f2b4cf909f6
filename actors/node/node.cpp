#include "actors/node/node.h"

#include <atomic>
#include <future>
#include <set>

#include "actors/node/cast.h"
#include "actors/system/held_credentials.h"
#include "runtime/store/library.h"

namespace troupe {
namespace {

int count_gpus(const std::vector<EngineOptions>& workers) {
  std::set<std::string> devices;
  for (const EngineOptions& worker : workers) devices.insert(worker.device);
  return static_cast<int>(devices.size() - devices.count("cpu"));
}

wire::Answer ask_agent(Network& network, wire::ToAgent question) {
  std::promise<wire::Answer> answer;
  const std::shared_ptr<Threads> thread = start_threads(1);
  network.ask(network.self(), std::move(question), kQuickAnswer, thread,
              [&](wire::Answer& given) { answer.set_value(std::move(given)); });
  wire::Answer given = answer.get_future().get();
  thread->finish();
  return given;
}

}  // namespace

struct Node::Parts {
  void set_ready(Result<bool> news) {
    std::unique_lock lock(mutex);
    if (!ready.ok()) return;
    const bool refused_on_rejoining = was_ready && !news.ok();
    was_ready |= news.ok() && news.value();
    ready = news;
    changed.notify_all();
    lock.unlock();
    if (refused_on_rejoining) cast->settings().on_failure(news.failure().message);
  }

  std::atomic<bool> failed = false;
  std::mutex mutex;  // guards the next three
  std::condition_variable changed;
  Result<bool> ready = false;
  bool was_ready = false;
  std::optional<Cast> cast;
};

Node::Node(NodeSettings settings) : parts_(std::make_unique<Parts>()) {
  Parts* const parts = parts_.get();
  settings.on_failure = [parts, name = settings.name, tell = settings.on_failure](const std::string& cause) {
    if (parts->failed.exchange(true)) return;
    spdlog::critical("node {} can't go on: {}", name, cause);
    if (tell) tell(cause);
  };
  const int threads = static_cast<int>(std::clamp(std::thread::hardware_concurrency() / 2, 2U, 16U));
  // The files may have been replaced by the time that it is elected.
  const auto credentials = std::make_shared<HeldCredentials>(settings.credentials);
  const PlatformOptions platform{credentials->paths(), settings.peer_timeout, threads, settings.on_failure};
  parts->cast.emplace(settings, [platform, credentials] { return start_caf(platform); });
  auto transfers = std::make_unique<UcxTransfers>(TransferOptions{
      .host = settings.host, .port = settings.transfer_port, .gpus = count_gpus(settings.workers)});
  parts->cast->start(std::move(transfers), read_base_model(settings), {},
                     std::bind_front(&Parts::set_ready, parts));
}

Node::~Node() = default;

int Node::port() const { return parts_->cast->port(); }

bool Node::wait_until_ready(std::chrono::milliseconds timeout) const {
  std::unique_lock lock(parts_->mutex);
  Result<bool>& ready = parts_->ready;
  parts_->changed.wait_for(lock, timeout, [&] { return !ready.ok() || ready.value(); });
  if (!ready.ok()) throw to_error(ready.failure());
  return ready.value();
}

client::NodeStatus Node::status() const {
  wire::Answer answer = ask_agent(parts_->cast->network(), wire::StatusQuery{false});
  if (const auto* failure = std::get_if<Failure>(&answer)) throw to_error(*failure);
  return std::get<client::NodeStatus>(std::move(answer));
}

client::Client Node::client() const {
  if (!parts_->cast->connection()) refuse("node '{}' is not a front", parts_->cast->settings().name);
  return client::Client(parts_->cast->connection());
}

void Node::set_adapter_dirs(std::vector<std::filesystem::path> dirs) {
  parts_->cast->library().importer().set_adapter_dirs(std::move(dirs));
}

void Node::finish_requests(std::chrono::milliseconds grace) {
  const auto deadline = std::chrono::steady_clock::now() + grace;
  ask_agent(parts_->cast->network(), wire::Leave{});
  for (;;) {
    const wire::Answer left = ask_agent(parts_->cast->network(), wire::Settle{.hand_over = true});
    const int* count = std::get_if<int>(&left);
    if ((count && *count == 0) || std::chrono::steady_clock::now() >= deadline) return;
    std::this_thread::sleep_for(50ms);
  }
}

}  // namespace troupe
