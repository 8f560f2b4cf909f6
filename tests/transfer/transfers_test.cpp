#include "runtime/transfer/transfers.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <future>
#include <random>

#include "runtime/common/error.h"

namespace troupe {
namespace {

using Bytes = std::vector<std::byte>;
using Catch::Contains;
using namespace std::chrono_literals;

std::shared_ptr<Bytes> random_bytes(size_t size) {
  auto bytes = std::make_shared<Bytes>(size);
  std::mt19937 random(size);
  for (size_t i = 0; i < size; i += 61) (*bytes)[i] = static_cast<std::byte>(random());
  return bytes;
}

Payload payload_of(const std::shared_ptr<Bytes>& bytes) { return {*bytes, bytes}; }

// Accepts connections, as the kernel does for a frozen process, and never answers.
struct SilentPort {
  SilentPort() {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    REQUIRE(bind(descriptor, reinterpret_cast<sockaddr*>(&address), length) == 0);
    REQUIRE(listen(descriptor, 8) == 0);
    getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length);
    port = ntohs(address.sin_port);
  }
  ~SilentPort() { close(descriptor); }

  int descriptor = socket(AF_INET, SOCK_STREAM, 0);
  int port = 0;
};

}  // namespace

TEST_CASE("payloads of any size arrive whole, several at once") {
  UcxTransfers source({}), receiver({});
  std::vector<std::future<bool>> outcomes;
  for (const size_t size : {1, 4096, 100'003, 24 << 20}) {
    outcomes.push_back(std::async(std::launch::async, [&, size] {
      const auto sent = random_bytes(size);
      Bytes received(size);
      const std::string transports = receiver.fetch(source.offer(payload_of(sent)), received);
      return received == *sent && !transports.empty() && transports != "unknown";
    }));
  }
  for (auto& outcome : outcomes) CHECK(outcome.get());
}

TEST_CASE("a payload is scattered over pieces") {
  UcxTransfers source({}), receiver({});
  const size_t count = GENERATE(size_t{2}, 7, kMaxPieces);
  const size_t piece = (4 << 20) / count;
  const auto sent = random_bytes(count * piece);
  Bytes received(sent->size()), expected;
  Scatter backwards;
  for (size_t i = count; i-- > 0;) {
    backwards.pieces.push_back({std::span(received).subspan(i * piece, piece)});
    expected.insert(expected.end(), &(*sent)[i * piece], &(*sent)[i * piece] + piece);
  }
  receiver.fetch(source.offer(payload_of(sent)), backwards);
  CHECK((received == expected));

  const auto shorter = random_bytes(sent->size() - piece);
  CHECK_THROWS_AS(receiver.fetch(source.offer(payload_of(shorter)), backwards), Error);
  backwards.prepare_thread = [] { throw std::runtime_error("no GPU"); };
  CHECK_THROWS_WITH(receiver.fetch(source.offer(payload_of(sent)), backwards), Contains("no GPU"));
}

TEST_CASE("a ticket works once, and only as it was issued") {
  UcxTransfers source({}), receiver({});
  const auto sent = random_bytes(50'000);
  Bytes received(sent->size());
  const Ticket ticket = source.offer(payload_of(sent));

  Ticket altered = ticket;
  altered.secret[3] ^= 1;
  CHECK_THROWS_AS(receiver.fetch(altered, received), Error);
  receiver.fetch(ticket, received);
  CHECK(received == *sent);
  CHECK_THROWS_AS(receiver.fetch(ticket, received), Error);

  Bytes too_small(100);
  CHECK_THROWS_WITH(receiver.fetch(source.offer(payload_of(sent)), too_small), Contains("something other"));
}

TEST_CASE("damage is caught by the checksum") {
  UcxTransfers source({}), receiver({});
  const auto sent = random_bytes(50'000);
  const Ticket ticket = source.offer(payload_of(sent));
  (*sent)[777] ^= std::byte{1};
  Bytes received(sent->size());
  CHECK_THROWS_WITH(receiver.fetch(ticket, received), Contains("checksum"));
}

TEST_CASE("an unused ticket expires and lets go of its payload") {
  UcxTransfers source({.ticket_life = 1ms}), receiver({});
  const auto sent = random_bytes(1000);
  std::promise<void> released;
  const Ticket ticket =
      source.offer({*sent, std::shared_ptr<void>(sent.get(), [&](void*) { released.set_value(); })});
  REQUIRE(released.get_future().wait_for(60s) == std::future_status::ready);
  Bytes received(sent->size());
  CHECK_THROWS_AS(receiver.fetch(ticket, received), Error);
}

TEST_CASE("a fetch from a source that is gone or frozen ends") {
  Bytes received(1000);
  SECTION("gone") {
    const Ticket ticket = UcxTransfers({}).offer(payload_of(random_bytes(1000)));
    CHECK_THROWS_WITH(UcxTransfers({}).fetch(ticket, received), Contains("failed"));
  }
  const SilentPort silent;
  const Ticket ticket{"127.0.0.1", silent.port, std::string(16, 'x'), received.size()};
  SECTION("frozen: by its deadline") {
    CHECK_THROWS_WITH(UcxTransfers({.patience = 200ms}).fetch(ticket, received), Contains("too long"));
  }
  SECTION("frozen: when its node is known to be lost") {
    UcxTransfers receiver({.patience = 1h});
    auto fetch = std::async(std::launch::async, [&] { receiver.fetch(ticket, received, "a"); });
    while (fetch.wait_for(50ms) != std::future_status::ready) receiver.abort("a");
    CHECK_THROWS_WITH(fetch.get(), Contains("its node is gone"));
  }
}

TEST_CASE("a node that stops ends the connections that are only half made") {
  UcxTransfers source({}), receiver({});
  const auto payload = random_bytes(1000);
  const Ticket ticket = source.offer(payload_of(payload));
  const int caller = socket(AF_INET, SOCK_STREAM, 0);
  const sockaddr_in address{AF_INET, htons(ticket.port), {htonl(INADDR_LOOPBACK)}};
  const timeval patience{.tv_sec = 30};
  setsockopt(caller, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  REQUIRE(connect(caller, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  // Connections are accepted in order, so the silent one has been when this is over.
  Bytes received(payload->size());
  receiver.fetch(ticket, received);

  source.close();
  char nothing = 0;
  CHECK(recv(caller, &nothing, 1, 0) == 0);
  close(caller);
}

TEST_CASE("several GPUs of one process need UCX 1.19") {
  CHECK(ucx_handles_gpus(1, 13, 1));
  CHECK_FALSE(ucx_handles_gpus(1, 18, 2));
  CHECK(ucx_handles_gpus(1, 19, 2));
  CHECK(ucx_handles_gpus(2, 0, 8));
}

TEST_CASE("a transfer port that is in use is named") {
  const SilentPort taken;
  CHECK_THROWS_WITH(UcxTransfers({.port = taken.port}),
                    Contains(std::to_string(taken.port)) && Contains("in use"));
}

}  // namespace troupe
