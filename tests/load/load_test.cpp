#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <cmath>
#include <thread>
#include <utility>

#include "bench/load/answer.h"
#include "bench/load/random_adapter.h"
#include "runtime/adapter/check.h"
#include "runtime/adapter/import.h"
#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "tests/support/files.h"

namespace troupe::load {
namespace {

constexpr std::string_view kToken =
    "data: {\"choices\": [{\"text\": \"a\", \"finish_reason\": null}]}\r\n\r\n";

// Answers completions only when `batch` of them wait, so a client with fewer in flight never finishes.
class BatchingServer {
 public:
  explicit BatchingServer(size_t batch) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    REQUIRE(bind(listener_, reinterpret_cast<sockaddr*>(&address), size) == 0);
    REQUIRE(listen(listener_, 64) == 0);
    getsockname(listener_, reinterpret_cast<sockaddr*>(&address), &size);
    url = fmt::format("http://127.0.0.1:{}/v1/", ntohs(address.sin_port));
    thread_ = std::thread([this, batch] { serve(batch); });
  }
  ~BatchingServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  std::string url;

 private:
  static std::string read_request(int client) {
    std::string request;
    char byte = 0;
    while (!request.ends_with("\r\n\r\n") && read(client, &byte, 1) == 1) request += byte;
    const size_t length = request.find("Content-Length:");
    std::string body(length == std::string::npos ? 0 : std::stoi(request.substr(length + 15)), ' ');
    if (!body.empty()) recv(client, body.data(), body.size(), MSG_WAITALL);
    return request.find("Bearer key") == std::string::npos ? "{}" : body;
  }

  static void reply(int client, int status, const std::string& body) {
    const std::string response = fmt::format("HTTP/1.0 {} -\r\n\r\n{}", status, body);
    send(client, response.data(), response.size(), MSG_NOSIGNAL);
    close(client);
  }

  static void complete(int client, const Json& request) {
    if (request.value("model", "gone") == "gone")
      return reply(client, 404, R"({"error": {"message": "no such model"}})");
    std::string stream = ": keep-alive\n\n";
    for (int i = 0; i < request["max_tokens"]; ++i) stream += kToken;
    reply(client, 200, stream + "data: [DONE]\n\n");
  }

  void serve(size_t batch) const {
    std::vector<std::pair<int, Json>> waiting;
    for (int client = 0; (client = accept(listener_, nullptr, nullptr)) >= 0;) {
      const std::string body = read_request(client);
      if (body.empty()) {
        reply(client, 200, R"({"data": [{"id": "a"}, {"id": "b"}, {"id": "gone"}]})");
      } else if (waiting.emplace_back(client, parse_json(body, "a request")); waiting.size() == batch) {
        for (const auto& [socket, request] : std::exchange(waiting, {})) complete(socket, request);
      }
    }
  }

  int listener_ = socket(AF_INET, SOCK_STREAM, 0);
  std::thread thread_;
};

}  // namespace

TEST_CASE("A run keeps its concurrency and counts what came back") {
  const BatchingServer server(6);
  const Report report = run({.url = server.url,
                             .api_key = "key",
                             .round_robin = true,
                             .requests = 18,
                             .concurrency = 6,
                             .input_tokens = {7, 7},
                             .output_tokens = {5, 5},
                             .progress = false});
  CHECK(report.completed == 12);
  CHECK(report.errors == std::map<std::string, int>{{"HTTP 404: no such model", 6}});
  CHECK(report.models_used == 2);
  CHECK(report.input_tokens == 12 * 7);
  CHECK(report.output_tokens == 12 * 5);
  CHECK(parse_json(to_json(report), "the report")["failed"] == 6);
  CHECK_THAT(to_table(report), Catch::Contains("12 completed and 6 failed"));
}

TEST_CASE("Arrivals don't wait for answers") {
  const BatchingServer server(30);
  const Options options{
      .url = server.url, .api_key = "key", .models = {"a"}, .requests = 30, .rate = 200, .progress = false};
  const Report report = run(options);
  CHECK(report.completed == 30);
  CHECK(report.time_to_first_token.max >= plan_requests(options).back().arrival);
}

TEST_CASE("A cancelled run doesn't wait for the list of models") {
  const BatchingServer server(2);  // which holds back its reply to a call without the key
  const std::atomic<bool> cancel = true;
  CHECK_THROWS_WITH(run({.url = server.url, .cancel = &cancel}), Catch::Contains("aborted"));
}

TEST_CASE("The plan has Poisson arrivals, Zipf models and uniform lengths, fixed by the seed") {
  Options options{.models = {"a", "b", "c"}, .requests = 20'000, .rate = 50};
  const std::vector<PlannedRequest> plan = plan_requests(options);
  double first_model = 0, tokens = 0, long_waits = 0;
  for (size_t i = 1; i < plan.size(); ++i) {
    first_model += plan[i].model == 0;
    tokens += plan[i].output_tokens;
    long_waits += plan[i].arrival - plan[i - 1].arrival > 1 / options.rate;
  }
  // Each margin is over four standard deviations.
  CHECK(first_model / options.requests == Approx(1 / (1 + 1 / 2.0 + 1 / 3.0)).margin(0.015));
  CHECK(tokens / options.requests == Approx(260).margin(5));
  CHECK(long_waits / options.requests == Approx(std::exp(-1)).margin(0.015));

  const std::string body = request_body(options, plan[9]);
  CHECK(request_body(options, plan_requests(options)[9]) == body);
  options.seed = 1;
  CHECK(request_body(options, plan_requests(options)[9]) != body);
}

TEST_CASE("Extra fields are merged into a request") {
  const Options options{.models = {"a"}, .extra_body = R"({"ignore_eos": null, "lora": 3})"};
  const Json body = parse_json(request_body(options, {.input_tokens = 4}), "the body");
  CHECK_FALSE(body.contains("ignore_eos"));
  CHECK(body["lora"] == 3);
  CHECK(body["prompt"].size() == 4);
}

TEST_CASE("Times and counts come from the stream, however it is cut") {
  Answer answer({.input_tokens = 1, .output_tokens = 9}, 10);
  answer.receive(kToken.substr(0, 9), 11);
  answer.receive(kToken.substr(9), 12);
  answer.receive(kToken, 20);
  answer.receive("data:{\"choices\": [{\"text\": \"\", \"finish_reason\": \"stop\"}]}\n", 21);
  answer.receive(R"(data: {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 5}})", 21);
  answer.finish(200, "", 22);
  Answer broken({}, 0);
  broken.receive(kToken, 1);
  broken.finish(200, "", 2);

  const Report report = summarize({answer, broken}, 25);
  CHECK(report.time_to_first_token.p50 == 2);
  CHECK(report.time_per_token.p99 == 2);
  CHECK(report.gap_between_chunks.max == 8);
  CHECK(report.latency.mean == 12);
  CHECK(report.input_tokens == 3);
  CHECK(report.output_tokens_per_second() == 0.2);
  CHECK(report.cut_short == 1);
  CHECK(report.failed == 1);
}

TEST_CASE("Bad options are refused") {
  CHECK(parse_range("8-512").high == 512);
  CHECK(parse_range("64").low == 64);
  for (const char* text : {"", "9-8", "1-", "12x"}) CHECK_THROWS_AS(parse_range(text), Error);
  CHECK_THROWS_WITH(plan_requests({.models = {"a"}, .rate = -1}), Catch::Contains("rate"));
  CHECK_THROWS_WITH(plan_requests({.models = {"a"}, .input_tokens = {0, 4}}),
                    Catch::Contains("input length"));
}

TEST_CASE("Random adapters differ by seed, and can be served") {
  const test::TempFolder folder;
  const std::string model = GENERATE("llama", "qwen3_next", "gpt_oss", "gemma4");
  const Architecture architecture = read_architecture(test::source_path("tests/data/models/" + model));
  const auto random_adapter = [&](uint64_t seed) {
    const std::filesystem::path path = folder.path() / std::to_string(seed);
    write_random_adapter(path, architecture, 2, {}, seed);
    return import_adapter(path);
  };
  const AdapterContent first = random_adapter(0);
  CHECK(first.hash() != random_adapter(1).hash());
  CHECK_NOTHROW(check_adapter(first, architecture, "llama"));
}

}  // namespace troupe::load
