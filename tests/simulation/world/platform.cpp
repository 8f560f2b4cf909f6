#include "tests/simulation/world/cables.h"

namespace troupe::simulation {
namespace {

constexpr Duration kLag = 40ms;

// Tasks that each wait for a while, of which any of the first `width` may be the next.
struct Line : std::enable_shared_from_this<Line> {
  Line(World& world, ProcessRef process, int width, Duration usual, Duration rare)
      : world(world), process(std::move(process)), width(width), usual(usual), rare(rare) {}

  void post(Task task) {
    if (stopped || !process->alive) return;
    tasks.push_back(std::move(task));
    const Duration lag = world.now() < process->busy_until ? world.up_to(kLag) : 0s;
    world.schedule(lag + world.delay(usual, rare), process, [self = shared_from_this()] { self->run_one(); });
  }

  void run_one() {
    if (stopped) return;
    const auto chosen =
        tasks.begin() + (width == 1 ? 0 : world.draw() % std::min<size_t>(width, tasks.size()));
    Task task = std::move(*chosen);
    tasks.erase(chosen);
    std::exchange(task, nullptr)();
    if (end_turn) end_turn();
  }

  void stop() {
    stopped = true;
    std::exchange(tasks, {}).clear();
  }

  World& world;
  const ProcessRef process;
  const int width;
  const Duration usual;
  const Duration rare;
  Task end_turn;
  std::deque<Task> tasks;
  bool stopped = false;
};

class SimulatedMailbox final : public Mailbox {
 public:
  explicit SimulatedMailbox(std::shared_ptr<Line> line) : line_(std::move(line)) {}

  void post(Task task) override { line_->post(std::move(task)); }
  void post_after(Milliseconds delay, Task task) override {
    line_->world.schedule(delay, line_->process,
                          [line = line_, task = std::move(task)]() mutable { line->post(std::move(task)); });
  }

 private:
  const std::shared_ptr<Line> line_;
};

class SimulatedThreads final : public Threads {
 public:
  explicit SimulatedThreads(std::shared_ptr<Line> line) : line_(std::move(line)) {}
  ~SimulatedThreads() override { line_->stop(); }

  void post(Task task) override { line_->post(std::move(task)); }
  void stop() override { line_->stop(); }
  // Only a process that ends calls it, and here those all die at once.
  void finish() override { line_->stop(); }

 private:
  const std::shared_ptr<Line> line_;
};

class SimulatedPlatform final : public Platform {
 public:
  SimulatedPlatform(World& world, Cables& cables, ProcessRef process)
      : world_(world), cables_(cables), process_(std::move(process)) {}

  Instant now() const override { return world_.now(); }
  uint64_t random() override { return world_.draw() | 1; }
  int cores() const override { return 8; }

  std::shared_ptr<Mailbox> spawn(Threading, Task end_turn) override {
    const auto& line = actors_.emplace_back(std::make_shared<Line>(world_, process_, 1, 200us, 10ms));
    line->end_turn = std::move(end_turn);
    return std::make_shared<SimulatedMailbox>(line);
  }

  // An engine has one thread, so its steps take 10 ms on average. Imports and fetches have several.
  std::unique_ptr<Threads> start_threads(int count) override {
    return std::make_unique<SimulatedThreads>(
        std::make_shared<Line>(world_, process_, count, 20ms, count == 1 ? 50ms : 500ms));
  }

  void stop() override {
    process_->alive = false;
    cables_.close_all(*process_);
    for (const auto& line : actors_) line->stop();
  }

  void open(Gateway& gateway) override { process_->gateway = &gateway; }

  int listen(const client::Address& address) override {
    cables_.listen(process_, address.port);
    return address.port;
  }

  void connect(const client::Address& address, client::Callback<RemoteRef> done) override {
    cables_.connect(process_, address, done);
  }

 private:
  World& world_;
  Cables& cables_;
  const ProcessRef process_;
  std::vector<std::shared_ptr<Line>> actors_;
};

}  // namespace

std::unique_ptr<Platform> platform_of(World& world, Cables& cables, ProcessRef process) {
  return std::make_unique<SimulatedPlatform>(world, cables, std::move(process));
}

}  // namespace troupe::simulation
