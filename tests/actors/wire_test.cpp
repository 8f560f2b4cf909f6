#include <boost/pfr/core.hpp>
#include <future>
#include <random>

#include "actors/protocol/codec.h"
#include "actors/system/actor.h"
#include "schema/aggregates.h"
#include "test_cluster.h"

namespace troupe::test {
namespace {

using schema::aggregates::kIs;

// Gives every field a random value, or spells out every field's value.
struct Walker {
  std::mt19937_64* random = nullptr;
  std::string spelled;

  template <class T, size_t... kIndex>
  void choose(T& value, std::index_sequence<kIndex...>) {
    const size_t chosen = (*random)() % sizeof...(kIndex);
    ((chosen == kIndex ? void(value.template emplace<kIndex>()) : void()), ...);
  }

  template <class T>
  void operator()(T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      constexpr bool kFew = std::is_enum_v<T> || std::is_same_v<T, bool>;
      if (random) value = static_cast<T>(kFew ? (*random)() % 2 : (*random)());
      spelled.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (random) value = std::string("a\0\xff", (*random)() % 4);
      spelled += '"' + value + '"';
    } else if constexpr (kIs<T, std::optional>) {
      if (random && (*random)() % 4) value.emplace();
      spelled += value ? '+' : '-';
      if (value) (*this)(*value);
    } else if constexpr (kIs<T, std::vector>) {
      if (random) value.resize((*random)() % 3);
      spelled += std::to_string(value.size());
      for (auto& element : value) (*this)(element);
    } else if constexpr (kIs<T, std::variant>) {
      if (random) choose(value, std::make_index_sequence<std::variant_size_v<T>>());
      spelled += std::to_string(value.index());
      std::visit(*this, value);
    } else {
      boost::pfr::for_each_field(value, *this);
    }
  }
};

// Keeps the cause of each Goodbye.
struct Listener final : Gateway {
  void received(const RemoteRef&, std::string bytes) override {
    const wire::Envelope envelope = wire::decode_envelope(bytes);
    const std::lock_guard lock(mutex);
    if (const auto* goodbye = std::get_if<wire::Goodbye>(&envelope.body)) causes.push_back(goodbye->cause);
  }
  void disconnected(const std::string&) override {}

  size_t count() {
    const std::lock_guard lock(mutex);
    return causes.size();
  }

  std::mutex mutex;
  std::vector<std::string> causes;
};

struct Thrower final : Recipient<wire::ToAgent> {
  using Recipient::Recipient;
  void receive(const Sender&, wire::ToAgent& message) override {
    if (std::holds_alternative<wire::Leave>(message)) refuse("not now");
    throw std::out_of_range("a bug");
  }
};

}  // namespace

TEST_CASE("every message survives the wire, and a damaged one is refused or read without harm") {
  std::mt19937_64 random(1);
  int refused = 0;
  // The rarest kind of message comes once in about 1,600.
  for (int i = 0; i < 20'000; ++i) {
    wire::Envelope sent;
    Walker filler{&random}, reader;
    filler(sent);
    std::string bytes = wire::encode(sent);
    wire::Envelope received = wire::decode_envelope(bytes);
    reader(received);
    if (reader.spelled != filler.spelled) FAIL("message " << i << " changed on the way");

    bytes[random() % bytes.size()] = static_cast<char>(random());
    try {
      wire::decode_envelope(bytes);
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > 1000);
}

TEST_CASE("a malformed or misdirected message ends its link, with the cause, and harms nothing else") {
  const TestCluster cluster;
  Listener listener;
  const std::unique_ptr<Platform> platform = start_caf({cluster.credentials, 60s, 1, [](const auto&) {}});
  platform->open(listener);
  std::promise<Result<RemoteRef>> connected;
  platform->connect({"127.0.0.1", cluster.head_port},
                    [&](const Result<RemoteRef>& made) { connected.set_value(made); });
  const RemoteRef head = connected.get_future().get().value();

  const auto encoded = [](wire::Body body) { return wire::encode(wire::Envelope{0, std::move(body)}); };
  for (const std::string& bytes :
       {std::string("not a message"), encoded(wire::ToWorker{99, wire::Withdraw{1}}),
        encoded(wire::ToStore(wire::Subscribe{})).substr(0, 16)}) {
    head->send(encoded(wire::Hello{"garbler#1", wire::kHead}));
    head->send(encoded(wire::ToFront(wire::Step{{{12345, 1}}})));  // a cancelled request's, and so no fault
    head->send(bytes);
  }
  wait_until([&] { return listener.count() == 3; });
  CHECK_THAT(listener.causes[0], Catch::Contains("not a whole message"));
  CHECK_THAT(listener.causes[1], Catch::Contains("no worker 99"));
  CHECK(matches_reference(cluster.connect().complete(reference_request("base")), "base"));
}

TEST_CASE("an actor that throws answers its caller, and ends its node unless it only refused") {
  const TempFolder folder;
  std::promise<std::string> crash;
  const std::unique_ptr<Platform> platform = start_caf(
      {make_credentials(folder), 60s, 1, [&](const std::string& cause) { crash.set_value(cause); }});
  Network network(*platform, "node");
  Thrower actor(network);
  network.set_routes(
      {[&](const Sender& from, wire::Body body) { actor.deliver(from, std::get<wire::ToAgent>(body)); }});

  auto crashed = crash.get_future();
  CHECK(failure_in(network, network.self(), wire::ToAgent(wire::Leave{})).message == "not now");
  CHECK(crashed.wait_for(0s) == std::future_status::timeout);
  CHECK(failure_in(network, network.self(), wire::ToAgent(wire::Stop{})).message == "a bug");
  REQUIRE(crashed.wait_for(kPatience) == std::future_status::ready);
  CHECK(crashed.get() == "a bug");
  network.close();
}

TEST_CASE("only the cluster's own keys get in, and bad files and ports are named") {
  const TestCluster cluster(std::vector<std::string>{});
  const auto connect = [](int port, const client::Credentials& keys) {
    return failure_of([&] { client::Client(client::Endpoint{{{"127.0.0.1", port}}, keys}); }).message;
  };
  const TempFolder elsewhere;
  client::Credentials keys = make_credentials(elsewhere);
  // With no worker it waits, and would fail if the stranger's end broke its connection.
  client::Stream bystander = cluster.connect().stream(reference_request("base"));
  bystander.next();
  CHECK_THAT(connect(cluster.head_port, keys), Catch::Contains("handshake"));
  CHECK(cluster.connect().status().nodes.at(0).open_requests == 1);
  keys.authority = cluster.credentials.authority;
  CHECK_THAT(connect(cluster.head_port, keys), Catch::Contains("own.pem"));
  keys = cluster.credentials;
  keys.key = elsewhere.path() / "missing.key";
  CHECK_THAT(connect(cluster.head_port, keys), Catch::Contains("missing.key"));

  NodeSettings second = cluster.settings("a");
  second.port = cluster.head_port;
  CHECK_THROWS_WITH(Node(second),
                    Catch::Contains(std::to_string(cluster.head_port)) && Catch::Contains("in use"));
  CHECK(cluster.connect().status().nodes.size() == 1);
}

}  // namespace troupe::test
