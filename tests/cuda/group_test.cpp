// A group of two shards on one GPU. NCCL launches no kernel for a group of one, and refuses two ranks of one
// process on one GPU, so the follower is this program again, in a process of its own.

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <future>
#include <thread>

#include "tests/kernels/plain_model.h"
#include "tests/kernels/subject.h"

namespace troupe::kernels::conformance {
namespace {

using namespace std::chrono_literals;

constexpr int kVocab = 40;
constexpr int kWidth = 64;
constexpr BackendOptions kSmallest{.shape = {1, kWidth, 64, 1, 1, 64, kVocab, 1}, .limits = {1, 1, 1}};

// A model of one table, of which each shard holds some columns. Its answer needs both of a step's sums.
class TableShard {
 public:
  explicit TableShard(Shard shard) : shard_(shard) {
    BackendOptions options = kSmallest;
    options.shard = shard;
    backend = backends_under_test().front().make(options);
    const Table values = random_table(kVocab, kWidth, 0.25, 1);
    table_.table = backend->load_matrix(kVocab, kWidth, [&](int first_row, std::span<Bf16> rows) {
      for (int i = 0; i < std::ssize(rows); ++i)
        rows[i] = to_bf16(i % shard.count == shard.index ? values[first_row][i] : 0);
    });
    rows_ = backend->make_activations(kWidth);
    backend->create_pool(1);
  }

  void submit(TokenId token) {
    const Head head{{table_.table, nullptr, {{0, 0, kVocab}}}};
    const SampleRow greedy{.vocab = kVocab, .sampling = {.temperature = 0}};
    backend->submit({.tokens = {token}, .slices = {{0, 1, 0, 0, 1}}, .pages = {0}, .samples = {greedy}}, [&] {
      backend->embed(table_, *rows_);
      if (shard_.count > 1) backend->all_reduce(*rows_);
      backend->sample(head, *rows_);
    });
  }

  std::unique_ptr<Backend> backend;

 private:
  Shard shard_;
  Embedding table_;
  std::unique_ptr<Activations> rows_;
};

class SocketPeers : public Peers {
 public:
  SocketPeers(int socket, bool leads) : socket_(socket), leads_(leads) {}

  void all_reduce(std::span<float> values) override {
    std::vector<float> theirs(values.size());
    send(std::as_bytes(values));
    receive(std::as_writable_bytes(std::span(theirs)));
    for (size_t i = 0; i < values.size(); ++i) values[i] += theirs[i];
  }

  void broadcast(std::span<std::byte> bytes) override { leads_ ? send(bytes) : receive(bytes); }

 private:
  void send(std::span<const std::byte> bytes) const {
    require_whole(::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), bytes);
  }
  void receive(std::span<std::byte> bytes) const {
    require_whole(recv(socket_, bytes.data(), bytes.size(), MSG_WAITALL), bytes);
  }
  static void require_whole(ssize_t moved, std::span<const std::byte> bytes) {
    if (moved != std::ssize(bytes)) throw std::runtime_error("the other shard is gone");
  }

  int socket_;
  bool leads_;
};

// What the follower is to do, if not to submit a token.
enum Order : TokenId { kJoin = -1, kCollect = -2, kVote = -3, kAbortAndEnd = -4 };

class Pair {
 public:
  Pair() {
    setenv("TROUPE_CUDA_SHARED_GPU", "1", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
  ~Pair() { kill_follower(); }
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;

  void start_follower() {
    kill_follower();
    int ends[2] = {};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    const char* words[] = {"follower", "[follower]", "--out", "/dev/null", nullptr};
    const int error =
        posix_spawn(&follower_, "/proc/self/exe", &actions, nullptr, const_cast<char**>(words), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    REQUIRE(error == 0);
    peers_ = std::make_shared<SocketPeers>(socket_ = ends[0], true);
  }

  void kill_follower() {
    if (follower_ == 0) return;
    kill(follower_, SIGKILL);
    waitpid(std::exchange(follower_, 0), nullptr, 0);
    close(socket_);
    peers_.reset();
  }

  void tell(TokenId order) { peers_->broadcast(std::as_writable_bytes(std::span(&order, 1))); }

  void form() {
    start_follower();
    join();
  }

  void join() {
    tell(kJoin);
    leader.backend->join_group(peers_);
  }

  // The first step of a group is launched directly, the second is recorded, and the third replays that.
  void check_answers() {
    for (const TokenId token : {3, 39, 17}) {
      tell(token);
      leader.submit(token);
      tell(kCollect);
      const auto chosen = leader.backend->collect().at(0).chosen;
      whole_.submit(token);
      const auto expected = whole_.backend->collect().at(0).chosen;
      CHECK(chosen.token == expected.token);
      CHECK(chosen.logprob == Approx(expected.logprob).margin(0.02));
    }
  }

  int follower() const { return follower_; }

  TableShard leader{{0, 2}};

 private:
  TableShard whole_{{0, 1}};
  int follower_ = 0;
  int socket_ = -1;
  std::shared_ptr<SocketPeers> peers_;
};

// Long enough for the test's own thread to be waiting by then. The result is the same if it is not.
template <class Work>
std::future<void> soon(Work work) {
  return std::async(std::launch::async, [work] {
    std::this_thread::sleep_for(200ms);
    work();
  });
}

}  // namespace

TEST_CASE("The follower of the tests of groups", "[.][follower]") {
  TableShard shard({1, 2});
  const auto peers = std::make_shared<SocketPeers>(STDIN_FILENO, false);
  while (true) {
    TokenId order = 0;
    peers->broadcast(std::as_writable_bytes(std::span(&order, 1)));
    if (order >= 0) shard.submit(order);
    if (order == kJoin) shard.backend->join_group(peers);
    if (order == kCollect) shard.backend->collect();
    // As a shard whose GPU never gets to the step.
    for (float unready = 1; order == kVote; unready = 1) peers->all_reduce({&unready, 1});
    if (order == kAbortAndEnd) {
      shard.backend->abort_group();
      std::this_thread::sleep_for(100ms);
      break;
    }
  }
}

TEST_CASE("The back end starts", "[device]") {
  const auto backend = backends_under_test().front().make(kSmallest);
  CHECK(backend->memory().free_bytes > 0);
}

TEST_CASE("A group's sums are recorded, aborted and made again", "[nccl]") {
  Pair pair;
  pair.form();
  pair.check_answers();

  pair.tell(1);
  pair.leader.submit(1);
  pair.leader.backend->abort_group();
  CHECK_THROWS_WITH(pair.leader.backend->collect(), Catch::Contains("group has broken"));
  pair.join();
  pair.check_answers();
}

TEST_CASE("A step that another shard fails gives no token, and the group forms again", "[nccl]") {
  Pair pair;
  Backend& leader = *pair.leader.backend;
  pair.form();
  pair.check_answers();
  pair.leader.submit(1);

  SECTION("it hangs, and another thread aborts") {
    pair.tell(kVote);
    const auto aborter = soon([&] { leader.abort_group(); });
    CHECK_THROWS_WITH(leader.collect(), Catch::Contains("group has broken"));
  }
  // Over sockets, NCCL may be the first to notice.
  SECTION("it dies") {
    pair.tell(kVote);
    const auto killer = soon([&] { kill(pair.follower(), SIGKILL); });
    CHECK_THROWS_WITH(leader.collect(), Catch::Contains("is gone") || Catch::Contains("NCCL failed"));
  }
  SECTION("it aborts, and hands on stale data") {
    pair.tell(1);
    pair.tell(kAbortAndEnd);
    siginfo_t end{};
    waitid(P_PID, pair.follower(), &end, WEXITED | WNOWAIT);
    CHECK_THROWS_WITH(leader.collect(), Catch::Contains("is gone") || Catch::Contains("NCCL failed"));
  }
  pair.form();
  pair.check_answers();
}

}  // namespace troupe::kernels::conformance
