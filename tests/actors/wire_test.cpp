#include <spdlog/sinks/ringbuffer_sink.h>
#include <spdlog/spdlog.h>

#include <boost/pfr/core.hpp>
#include <random>

#include "actors/protocol/codec.h"
#include "actors/system/actor_system.h"
#include "test_cluster.h"

namespace troupe::test {
namespace {

template <class T, template <class...> class Template>
constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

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

struct Deaf final : GatewayListener {
  void received(const RemoteRef&, std::string) override {}
  void disconnected(const std::string&) override {}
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

TEST_CASE("a malformed message between nodes gives one error and harms nothing") {
  const auto log = std::make_shared<spdlog::sinks::ringbuffer_sink_mt>(1000);
  const auto usual = spdlog::default_logger();
  spdlog::set_default_logger(std::make_shared<spdlog::logger>("test", log));
  {
    TestCluster cluster;
    Deaf deaf;
    ActorSystem system(cluster.credentials, 60s, 1, deaf);
    RemoteRef head = system.connect({"127.0.0.1", cluster.head_port});
    head->send(wire::encode(wire::Envelope{0, wire::Hello{"garbler#1", wire::kHead}}));
    head->send("not a message");
    head->send(wire::encode(wire::Envelope{0, wire::ToWorker{99, wire::Withdraw{1}}}));
    head->send(wire::encode(wire::Envelope{0, wire::ToFront(wire::Step{{{12345, 1}}})}));
    head->send(wire::encode(wire::Envelope{0, wire::ToStore(wire::Subscribe{})}).substr(0, 16));

    const auto errors = [&] {
      return std::ranges::count_if(log->last_formatted(), [](const std::string& line) {
        return line.find("malformed message from garbler: ") != std::string::npos;
      });
    };
    wait_until([&] { return errors() == 2; });
    CHECK(matches_reference(cluster.connect().complete(reference_request("base")), "base"));
    head = nullptr;
    system.await_actors();
  }
  spdlog::set_default_logger(usual);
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
