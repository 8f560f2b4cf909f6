// Takes a request through the router, a dialect and back, and checks the reply and the log.

#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <charconv>
#include <sstream>

#include "cluster/http/router.h"

#include "runtime/common/error.h"
#include "tests/fuzz/driver/fuzzer.h"
#include "tests/fuzz/http/seeds.h"
#include "tests/fuzz/http/stand_in.h"

namespace troupe::fuzz {
namespace {

using http::take_until;

void expect(bool holds, std::string_view claim, std::string_view evidence) {
  if (!holds) fail(ErrorKind::internal, "expected that {}: {}", claim, evidence);
}

struct RecordingChannel final : http::Channel {
  void start_body() override { wants_body = true; }
  void pause_body() override { wants_body = false; }
  bool take_seat(const Share&) override { return true; }
  bool can_stay_open() const override { return true; }
  std::string_view reason_phrase(int) const override { return ""; }
  void send(std::string bytes) override { reply += bytes; }
  void end_reply(bool) override {}

  bool wants_body = false;
  std::string reply;
};

struct OpenRouter {
  OpenRouter(const std::shared_ptr<client::Connection>& cluster, const http::Options& options)
      : services(client::Client(cluster), "base", router.keys(), [] { return 1; }) {
    router.configure(options);
    router.open(services);
  }

  http::Router router;
  http::Services services;
};

// One for all runs, since its metrics are slow to set up.
struct Rig {
  Rig() {
    spdlog::default_logger()->sinks() = {std::make_shared<spdlog::sinks::ostream_sink_st>(log)};
    spdlog::set_pattern("%v");
    spdlog::set_level(spdlog::level::debug);
  }

  std::ostringstream log;
  std::shared_ptr<client::Connection> cluster = std::make_shared<client::Connection>();
  OpenRouter keyless{cluster, {.allowed_origins = {"https://app"}}};
  OpenRouter keyed{cluster,
                   {.tenants = {{.name = "ops", .key = "key", .adapters = {"sql", "*/*"}, .admin = true}}}};
};

// Leaves the body in `input`.
http::RequestHead take_head(std::string_view& input) {
  std::string_view lines = take_until(input, "\n\n");
  std::string_view start = take_until(lines, "\n");
  http::RequestHead head{
      .method = std::string(take_until(start, " ")), .from_loopback = true, .http_1_1 = false};
  head.target = start;
  while (!lines.empty()) {
    std::string_view line = take_until(lines, "\n");
    const std::string_view name = take_until(line, ": ");
    head.headers.emplace(name, line);
  }
  return head;
}

int number_in(std::string_view text) {
  int number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

void check_reply(std::string_view reply) {
  const std::string_view head = take_until(reply, "\r\n\r\n");
  const auto has = [&](const char* header) { return head.find(header) != std::string_view::npos; };
  if (has("\r\nContent-Type: application/json")) expect(Json::accept(reply), "the body is JSON", reply);
  while (has("\r\nContent-Type: text/event-stream") && !reply.empty()) {
    std::string_view event = take_until(reply, "\n\n");
    if (event.starts_with("event: ")) take_until(event, "\n");
    if (event == ": keep-alive" || (event == "data: [DONE]" && reply.empty())) continue;
    expect(event.starts_with("data: ") && Json::accept(event.substr(6)), "an event is JSON", event);
  }
}

// It tells of an internal error even where a stream's status can't.
void check_log(const std::string& line) {
  expect(Json::accept(line), "one line of JSON is logged", line);
  const std::string error = Json::parse(line).value("error", "refused");
  expect(error == "refused" || error == client::Connection::kFailureMessage, "the front did not fail", line);
}

void serve(std::string_view input) {
  static Rig rig;
  const http::RequestHead head = take_head(input);
  client::Connection& cluster = *rig.cluster = {};
  cluster.script = {std::string(head.header("x-answer")), number_in(head.header("x-fail-at")),
                    head.headers.contains("x-replaced")};
  rig.log.str("");

  RecordingChannel channel;
  const auto exchange = std::make_shared<http::Exchange>(head, channel, rig.cluster);
  http::Router& router = (head.headers.contains("authorization") ? rig.keyed : rig.keyless).router;
  router.handle(exchange);
  // A call that must first renew the keys asks for its body later.
  const auto offer_body = [&] {
    if (std::exchange(channel.wants_body, false)) exchange->receive(input, true);
  };
  offer_body();
  const int leave_at = number_in(head.header("x-leave-at"));
  bool left = false;
  for (int turn = 1; !cluster.tasks.empty(); ++turn) {
    if (head.headers.contains("x-slow")) exchange->tick(http::Clock::now() + std::chrono::minutes(1));
    if (turn == leave_at && (left = !exchange->closed())) exchange->close(false);
    const http::Task task = std::move(cluster.tasks.front());
    cluster.tasks.pop_front();
    task();
    offer_body();
  }

  expect(exchange->closed(), "the reply ended", channel.reply);
  expect(router.memory()->used() == 0 && exchange.use_count() == 1, "the call is gone", channel.reply);
  check_log(rig.log.str());
  if (!left && head.method != "HEAD") check_reply(channel.reply);
  if (exchange->status() >= 400) refuse("{}", channel.reply);
}

}  // namespace

std::vector<Fuzzer> fuzzers() {
  return {{"openai", openai_seeds, serve},
          {"agent_routes", agent_seeds, serve},
          {"vllm", vllm_seeds, serve},
          {"lorax", lorax_seeds, serve},
          {"triton", triton_seeds, serve}};
}

}  // namespace troupe::fuzz
