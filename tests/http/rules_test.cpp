// The front's rules and grammars, with no server.

#include <catch2/catch.hpp>

#include "actors/tenancy/rights.h"
#include "cluster/http/encodings.h"
#include "cluster/http/gate.h"
#include "cluster/http/metrics.h"
#include "cluster/http/problem.h"
#include "cluster/http/rate_limit.h"

namespace troupe::http {
namespace {

using Catch::Contains;
using namespace std::chrono_literals;

int admission(const Options& options, Access access, decltype(RequestHead::headers) headers,
              bool local = true) {
  headers.emplace("host", "127.0.0.1:8000");
  const RequestHead head{.headers = std::move(headers), .from_loopback = local};
  KeyRing keys;
  keys.declare(options.tenants);
  keys.renew({.revision = 1}, Clock::now());
  try {
    admit(head, access, keys.find(key_of(head), Clock::now()), options);
    return 200;
  } catch (const Problem& problem) {
    return problem.status;
  }
}

}  // namespace

TEST_CASE("paths match with slashes inside a name") {
  CHECK(match_path("/v2/models/{m}/versions/{v}/generate", "/v2/models/org/name/versions/1/generate") ==
        Parameters{{"m", "org/name"}, {"v", "1"}});
  CHECK(match_path("/v1/models/{m}", "/v1/models/a/b") == Parameters{{"m", "a/b"}});
  CHECK_FALSE(match_path("/v2/models/{m}/generate", "/v2/models/a/generate_stream"));
  CHECK_FALSE(match_path("/v1/models/{m}", "/v1/models/"));
  CHECK_FALSE(match_path("/", "/health"));
}

TEST_CASE("URLs are decoded") {
  const Url url = parse_url("/a+b%2Fc?after=x+y%26&limit=3");
  CHECK(url.path == "/a+b/c");
  CHECK(url.query == Parameters{{"after", "x y&"}, {"limit", "3"}});
  CHECK_THROWS_AS(parse_url(GENERATE("/%", "/%4", "/%zz", "/%-1")), Problem);
}

TEST_CASE("a form is split into its parts") {
  const std::string type = "Multipart/Form-Data; boundary=\"b\"";
  const std::string body =
      "--b\r\nContent-Disposition: form-data; name=\"name\"\r\n\r\nsql\r\n"
      "--b\r\nContent-Type: x\r\ncontent-disposition: form-data; filename=\"../a;b.json\"; name=file\r\n\r\n"
      "\r\n\r\n--\r\n--b--\r\n";
  const auto parts = parse_multipart(type, body);
  REQUIRE(parts.size() == 2);
  CHECK((parts[0].name == "name" && parts[0].filename.empty() && parts[0].content == "sql"));
  CHECK((parts[1].name == "file" && parts[1].filename == "a;b.json" && parts[1].content == "\r\n\r\n--"));
  for (size_t size = 0; size < body.size() - 2; ++size) {
    CHECK_THROWS_AS(parse_multipart(type, std::string_view(body).substr(0, size)), Problem);
  }
}

TEST_CASE("a tenant uses only the adapters that its patterns match") {
  const client::Caller tenant{.rights = rights_of({.adapters = {"sql", "acme-*", "team/*/v*-final"}})};
  for (const char* name : {"sql", "acme-", "acme-x/y", "team/a/v2-final"}) CHECK(may_use(tenant, name));
  for (const char* name : {"sql2", "x-acme-1", "acme-x/../sql2", "team/a/v2", "team/v-final"}) {
    CHECK_FALSE(may_use(tenant, name));
  }
  CHECK_FALSE(may_use({.rights = rights_of({.adapters = {}})}, "sql"));
}

TEST_CASE("with keys, the key alone decides") {
  const Options options{.tenants = {{.name = "user", .key = "u"},
                                    {.name = "ops", .key = "o", .admin = true},
                                    {.name = "team", .key = "t", .adapters = {"team-*"}, .admin = true}}};
  CHECK(admission(options, Access::open, {}) == 200);
  CHECK(admission(options, Access::read, {}) == 401);
  CHECK(admission(options, Access::read, {{"authorization", "Bearer x"}}) == 401);
  CHECK(admission(options, Access::metered, {{"authorization", "bearer  u"}}) == 200);
  CHECK(admission(options, Access::admin, {{"authorization", "Bearer u"}}) == 403);
  CHECK(admission(options, Access::admin, {{"authorization", "Bearer o"}}, false) == 200);
  CHECK(admission(options, Access::owner, {{"authorization", "Bearer o"}}) == 200);
  CHECK(admission(options, Access::admin, {{"authorization", "Bearer t"}}) == 200);
  CHECK(admission(options, Access::owner, {{"authorization", "Bearer t"}}) == 403);
}

TEST_CASE("with no key, only local programs change adapters") {
  const Options options{.allowed_origins = {"https://app.example"}};
  CHECK(admission(options, Access::admin, {}) == 200);
  CHECK(admission(options, Access::admin, {{"origin", "http://127.0.0.1:8000"}}) == 200);
  CHECK(admission(options, Access::metered, {}, false) == 200);
  CHECK(admission(options, Access::metered, {{"origin", "http://box:8000"}, {"host", "box:8000"}}, false) ==
        200);
  CHECK(admission(options, Access::metered, {{"origin", "https://app.example"}}) == 200);

  CHECK(admission(options, Access::admin, {}, false) == 403);
  CHECK(admission(options, Access::admin, {{"x-forwarded-for", "192.0.2.1"}}) == 403);
  CHECK(admission(options, Access::admin, {{"origin", "https://app.example"}}) == 403);
  for (const Access access : {Access::metered, Access::admin}) {
    CHECK(admission(options, access, {{"origin", "http://127.0.0.1:9000"}}) == 403);
    CHECK(admission(options, access, {{"origin", "null"}}) == 403);
    CHECK(admission(options, access, {{"origin", "http://rebound.example"}, {"host", "rebound.example"}}) ==
          403);
  }
}

TEST_CASE("a rate limit allows a minute's burst, then refills evenly") {
  RateLimit limit;
  const auto charge = [&](Clock::time_point now) { return limit.try_take("acme", 6, 1, now); };
  const auto start = Clock::now();
  for (int i = 0; i < 6; ++i) CHECK_FALSE(charge(start));
  CHECK(charge(start + 500ms) == 10);
  CHECK_FALSE(charge(start + 11s));
  CHECK(charge(start + 11s));
  for (int i = 0; i < 6; ++i) CHECK_FALSE(charge(start + 1h));
  CHECK(charge(start + 1h));
}

TEST_CASE("bad options are refused without showing a key") {
  CHECK_THROWS_WITH(check_options({.tenants = {{"a", "secret"}, {"b", "secret"}}}),
                    Contains("same key") && !Contains("secret"));
  CHECK_THROWS_WITH(check_options({.tenants = {{"a", "secret\n"}}}), Contains("line ends"));
  CHECK_THROWS_WITH(check_options({.tenants = {{.name = "a", .key = "k", .weight = 0}}}), Contains("weight"));
  CHECK_THROWS_WITH(check_options({.certificate = "cert.pem"}), Contains("both"));
  CHECK_THROWS_WITH(check_options({.allowed_origins = {"https://app.example/"}}), Contains("final slash"));
}

TEST_CASE("vLLM's gauges count a group of shards once, and only ready nodes' room") {
  const client::WorkerStatus leader{
      .max_running = 8, .pool = {.total_bytes = 100, .kv_bytes = 50}, .running_adapters = {"a", "b,c"}};
  const client::WorkerStatus follower{.max_running = 8, .pool = {.total_bytes = 100}, .shard = 1};
  const client::Status status{
      .nodes = {{.name = "a", .state = client::NodeState::ready, .workers = {leader, follower}},
                {.name = "b", .state = client::NodeState::draining, .workers = {leader}}}};
  const std::string text = Metrics("base").render(status, 0, {});
  CHECK_THAT(text, Contains(R"(max_lora="8",running_lora_adapters="a",)"));
  CHECK_THAT(text, Contains(R"(vllm:kv_cache_usage_perc{model_name="base"} 0.5)"));
}

TEST_CASE("adapters' labels are bounded and escaped") {
  Metrics metrics("base");
  metrics.count_answer("a\"} 1\nb\\", {}, 1);
  for (int i = 0; i < 1000; ++i) metrics.count_answer(std::to_string(i), {}, 1);
  const std::string text = metrics.render({}, 0, {});
  CHECK_THAT(text, Contains(R"(troupe_adapter_requests_total{adapter="a\"} 1\nb\\"} 1)"));
  CHECK_THAT(text, Contains("troupe_adapter_requests_total{adapter=\"(other)\"} 901"));
}

}  // namespace troupe::http
