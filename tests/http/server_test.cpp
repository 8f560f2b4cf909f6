// The transport, over real sockets.

#include "cluster/http/transport/server.h"

#include <netinet/in.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <future>

#include "cluster/http/inbox.h"

namespace troupe::http {
namespace {

using Catch::Contains;
using Catch::EndsWith;
using Catch::StartsWith;
using namespace std::chrono_literals;

class Peer {
 public:
  explicit Peer(const Server& server, std::string_view request = "") {
    const timeval patience{.tv_sec = 60};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    const sockaddr_in address{AF_INET, htons(server.port()), {htonl(INADDR_LOOPBACK)}};
    REQUIRE(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    send(request);
  }
  ~Peer() { close(socket_); }

  void send(std::string_view bytes) const {
    REQUIRE(::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
  }

  // Until `ending`, or with none until the server closes.
  std::string read(std::string_view ending = "") const {
    std::string text;
    for (char byte = 0; ending.empty() || !text.ends_with(ending); text += byte) {
      const ssize_t count = recv(socket_, &byte, 1, 0);
      if (count < 0) FAIL("the connection failed after: " << text);
      if (count == 0) break;
    }
    return text;
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

void echo_body(const std::shared_ptr<Exchange>& exchange) {
  const auto body = std::make_shared<std::string>();
  exchange->read_body([body](std::string_view piece) { *body += piece; },
                      [body, exchange] { exchange->reply(200, "text/plain", "<" + *body + ">"); });
}

// Begins a stream that it never ends, and says how that was closed.
struct EndlessStream {
  Server::Handler handler(const std::string& first_piece) {
    return [this, first_piece](const std::shared_ptr<Exchange>& exchange) {
      exchange->on_close([this](bool replied) { closed.set_value(replied); });
      exchange->begin("text/plain");
      exchange->write(first_piece);
      exchange->on_silence(0s, [exchange] { exchange->write("tick"); });
    };
  }
  bool was_abandoned() {
    auto outcome = closed.get_future();
    return outcome.wait_for(60s) == std::future_status::ready && !outcome.get();
  }

  std::promise<bool> closed;
};

constexpr std::string_view kGet = "GET / HTTP/1.1\r\n\r\n";

}  // namespace

TEST_CASE("one connection carries plain, chunked and pipelined requests") {
  Server server({});
  server.start(echo_body);
  const Peer peer(server, "POST / HTTP/1.1\r\nContent-Length: 3\r\nExpect: 100-continue\r\n\r\n");
  CHECK(peer.read("\r\n\r\n") == "HTTP/1.1 100 Continue\r\n\r\n");
  peer.send(
      "onePOST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nt\r\n2\r\nwo\r\n0\r\n\r\n"
      "GET / HTTP/1.1\r\nConnection: close\r\n\r\n");
  CHECK_THAT(peer.read(">"), EndsWith("<one>"));
  CHECK_THAT(peer.read(">"), EndsWith("<two>"));
  CHECK_THAT(peer.read(), EndsWith("<>"));
}

TEST_CASE("what is not HTTP, or too much of it, is answered and closed") {
  Server server({});
  server.start(echo_body);
  CHECK_THAT(Peer(server, "hello\r\n\r\n").read(), StartsWith("HTTP/1.1 400"));
  CHECK_THAT(Peer(server, "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n").read(),
             StartsWith("HTTP/1.1 400"));
  CHECK_THAT(Peer(server, "GET / HTTP/1.1\r\nX: " + std::string(2 * kMaxHeadBytes, 'x')).read(),
             StartsWith("HTTP/1.1 431"));
  CHECK_THAT(Peer(server, "POST / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n" + std::string(kGet)).read(),
             StartsWith("HTTP/1.1 400") && !Contains("200 OK"));
}

TEST_CASE("a refusal reaches a client that is still sending") {
  Server server({});
  server.start([](const auto& exchange) { exchange->reply(413, "text/plain", "no"); });
  const Peer peer(server, "POST / HTTP/1.1\r\nContent-Length: 8000000\r\n\r\n" + std::string(8'000'000, 'x'));
  CHECK_THAT(peer.read(), StartsWith("HTTP/1.1 413") && Contains("Connection: close"));
}

TEST_CASE("a tenant at the limit of connections gets no more, and gives one up to another") {
  Server server({.max_connections = 2});
  server.start([](const std::shared_ptr<Exchange>& exchange) {
    exchange->reply(exchange->take_seat({exchange->head().target}) ? 200 : 503, "text/plain", "<>");
  });
  const auto request_of = [](const std::string& tenant) { return "GET /" + tenant + " HTTP/1.1\r\n\r\n"; };
  const Peer oldest(server, request_of("a"));
  CHECK_THAT(oldest.read(">"), StartsWith("HTTP/1.1 200"));
  const Peer second(server, request_of("a"));
  CHECK_THAT(second.read(">"), StartsWith("HTTP/1.1 200"));
  CHECK_THAT(Peer(server, request_of("a")).read(), StartsWith("HTTP/1.1 503"));
  CHECK_THAT(Peer(server, request_of("b")).read(">"), StartsWith("HTTP/1.1 200"));
  CHECK(oldest.read().empty());
}

TEST_CASE("a client that stops sending is dropped") {
  Server server({.client_timeout = 100ms});
  server.start(echo_body);
  const Peer silent(server);
  const Peer half_a_head(server, "GET / HT");
  const Peer half_a_body(server, "POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf");
  CHECK((silent.read() + half_a_head.read() + half_a_body.read()).empty());
}

TEST_CASE("a stream is abandoned when") {
  EndlessStream stream;
  SECTION("its client leaves") {
    Server server({});
    server.start(stream.handler("first"));
    CHECK_THAT(Peer(server, kGet).read("tick"), Contains("5\r\nfirst\r\n"));
    CHECK(stream.was_abandoned());
  }
  SECTION("its client stops reading, for too long or too much") {
    Server server(GENERATE(
        ServerOptions{.client_timeout = 1s}, ServerOptions{.client_timeout = 1h, .max_backlog_bytes = 1},
        ServerOptions{.client_timeout = 1h, .memory = std::make_shared<Room>(1 << 20, kSmallBytes)}));
    server.start(stream.handler(std::string(16 << 20, 'x')));
    const Peer peer(server, kGet);
    CHECK(stream.was_abandoned());
  }
  SECTION("the grace runs out") {
    Server server({});
    server.start(stream.handler("first"));
    const Peer peer(server, kGet);
    peer.read("first");
    server.stop(10ms);
    CHECK(stream.was_abandoned());
  }
}

TEST_CASE("a piece longer than the backlog's limit reaches a client that reads") {
  Server server({.max_backlog_bytes = 300'000});
  server.start([](const auto& exchange) {
    exchange->begin("text/plain");
    exchange->write(std::string(310'000, 'x'));
    exchange->end();
  });
  CHECK(Peer(server, kGet).read("\r\n0\r\n\r\n").size() > 310'000);
}

TEST_CASE("stopping waits for a reply under way and serves meanwhile, but doesn't wait for an idle client") {
  Server server({});
  server.start(echo_body);
  const Peer idle(server, kGet);
  idle.read(">");
  const Peer busy(server, "POST / HTTP/1.1\r\nContent-Length: 4\r\nExpect: 100-continue\r\n\r\n");
  busy.read("\r\n\r\n");
  auto stopped = std::async(std::launch::async, [&] { server.stop(1h); });
  CHECK(stopped.wait_for(100ms) == std::future_status::timeout);
  CHECK_THAT(Peer(server, kGet).read(">"), StartsWith("HTTP/1.1 200"));
  busy.send("late");
  CHECK_THAT(busy.read(), EndsWith("<late>"));
  CHECK(idle.read().empty());
}

TEST_CASE("a flooded inbox takes turns with another, and gives up beyond its capacity") {
  struct ManualLoop final : Loop {
    void post(Task task) override { tasks.push_back(std::move(task)); }
    void offload(const Share&, size_t, Task task) override { post(std::move(task)); }
    std::deque<Task> tasks;
  };
  const auto loop = std::make_shared<ManualLoop>();
  std::string order;
  const auto fill = [&](char letter, int count) {
    const auto inbox = std::make_shared<Inbox>(loop, 4, [&] { order += '!'; });
    for (int i = 0; i < count; ++i) {
      inbox->post([&order, letter] {
        order += letter;
        std::this_thread::sleep_for(2ms);  // longer than a turn
      });
    }
  };
  fill('a', 4);
  fill('b', 1);
  fill('c', 9);
  for (; !loop->tasks.empty(); loop->tasks.pop_front()) loop->tasks.front()();
  CHECK(order == "ab!aaa");
}

TEST_CASE("a loop runs what is ready before a flood of streams' tasks") {
  Server server({});
  std::promise<std::shared_ptr<Loop>> found;
  server.start([&](const std::shared_ptr<Exchange>& exchange) { found.set_value(exchange->loop()); });
  const Peer client(server, "GET / HTTP/1.1\r\n\r\n");
  const std::shared_ptr<Loop> loop = found.get_future().get();

  std::string order;
  std::promise<void> done;
  const auto slowly = [&] {
    order += 's';
    std::this_thread::sleep_for(2ms);  // longer than streams have the loop at a time
  };
  loop->post([&] {
    for (int i = 0; i < 4; ++i) loop->post_behind(slowly);
    loop->post_behind([&] { done.set_value(); });
    loop->post([&] { order += 'n'; });
  });
  done.get_future().wait();
  CHECK(order.find('n') < 3);
  CHECK(order.size() == 5);
}

TEST_CASE("a port in use is named") {
  const Server first({});
  CHECK_THROWS_WITH(Server({.port = first.port()}),
                    Contains(std::to_string(first.port())) && Contains("in use"));
}

}  // namespace troupe::http
