#include "cluster/config/config.h"

#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <catch2/catch.hpp>
#include <sstream>

#include "cluster/host/planning.h"
#include "tests/support/files.h"

namespace troupe {
namespace {

using Catch::Contains;
using Texts = std::vector<std::string>;

struct ConfigFile {
  ClusterConfig read(const std::string& text) const { return read_config(folder.write("nodes.yaml", text)); }

  test::TempFolder folder;
};

constexpr char kFullConfig[] = R"(model: models/tiny  # a comment
name: base
http: 0.0.0.0:9000
state_dir: ../state
tensor_parallel: 1
adapters:
  sql: adapters/sql/
  support: hf://acme/support-lora@v3
adapter_dirs: [adapters]
tenants:
  acme: {key: secret, adapters: [sql, "acme-*"], requests_per_minute: 600, weight: 2}
autoscale: {min: 1, max: 3, down_after: 5m}
nodes:
  - name: head
    devices: []
  - name: a
    host: GPU-1.example
    devices: [CUDA:0, cuda:1]
    pool: 60GiB
    host_cache: 1.5 gb
    http: "[::1]:8001"
    standby: yes
)";

TEST_CASE_METHOD(ConfigFile, "only the model is required") {
  const ClusterConfig config = read("model: acme/tiny");
  CHECK(config.shared.model == "acme/tiny");
  CHECK(config.shared.name == "acme/tiny");
  CHECK(config.state_dir == folder.path() / ".troupe");
  REQUIRE(config.nodes.size() == 1);
  CHECK(config.nodes[0].devices == Texts{"auto"});
  CHECK(config.nodes[0].http.value().text() == "127.0.0.1:8000");
}

TEST_CASE_METHOD(ConfigFile, "a full file is read the same however it was saved") {
  folder.write("models/tiny/config.json", "{}");
  std::string text = kFullConfig;
  if (GENERATE(false, true)) {
    text = "\xEF\xBB\xBF";
    for (const char c : std::string(kFullConfig)) text += c == '\n' ? " \r\n" : std::string(1, c);
  }
  const ClusterConfig config = read(text);
  CHECK(config.shared.model == folder.path() / "models/tiny");
  CHECK(config.state_dir == folder.path().parent_path() / "state");
  CHECK(read_state_dir(folder.path() / "nodes.yaml") == config.state_dir);
  CHECK(config.adapters.at("sql") == folder.path() / "adapters/sql");
  CHECK(config.adapters.at("support") == "hf://acme/support-lora@v3");
  CHECK(config.front.tenants.at(0).adapters == Texts{"sql", "acme-*"});
  CHECK(config.autoscale.value().down_after_seconds == 300);
  CHECK(config.nodes[0].devices.empty());
  CHECK(config.nodes[0].http.value().text() == "0.0.0.0:9000");
  const NodeConfig& node = config.nodes.at(1);
  CHECK(node.host == "gpu-1.example");
  CHECK(node.devices == Texts{"cuda:0", "cuda:1"});
  CHECK(node.pool_bytes == uint64_t{60} << 30);
  CHECK(node.host_cache_bytes == 1'500'000'000);
  CHECK(node.http.value().host == "::1");
  CHECK(node.standby);
}

TEST_CASE_METHOD(ConfigFile, "keys may have any letter case, and nodes may share settings") {
  const ClusterConfig config = read(
      "Model: m\rSTATE-DIR: état 1\rnodes:\r"
      "  - &first {name: a, Pool: 2\u00a0GiB, threads: 3}\r"
      "  - {threads: 5, <<: *first, name: b}\r");
  CHECK(config.state_dir == folder.path() / "état 1");
  CHECK(read_state_dir(folder.path() / "nodes.yaml") == config.state_dir);
  const NodeConfig& node = config.nodes.at(1);
  CHECK(node.name == "b");
  CHECK(node.pool_bytes == uint64_t{2} << 30);
  CHECK(node.threads == 5);
}

TEST_CASE_METHOD(ConfigFile, "a value may be spelt as people and other tools do") {
  const auto [typed, clean] = GENERATE(table<std::string, std::string>({
      {"max_context: 32_768", "max_context: 32768"},
      {"max_context: 32K", "max_context: 32768"},
      {"max_context: auto", ""},
      {"step_tokens: 4096.0\nmax_running: 1e2", "step_tokens: 4096\nmax_running: 100"},
      {"prefix_cache: 0\nspeculation: on\nquantization: off", "prefix_cache: false"},
      {"http: http://0.0.0.0:9000/", "http: 0.0.0.0:9000"},
      {"http: no", "http: off"},
      {"grace: 1h1m30s\nstep_timeout: 2 minutes\npeer_timeout: 500ms",
       "grace: 3690\nstep_timeout: 120\npeer_timeout: 0.5"},
      {"name: \u200bbase\u00a0\napi_key: |\n  abc\n", "name: base\napi_key: abc"},
      {"adapters: []\ntenants: []", ""},
      {"x-gpus: &g {devices: [0, 1], memory_fraction: 90%}\nnodes: [{name: a, <<: *g}]",
       "nodes: [{name: a, devices: [cuda:0, cuda:1], memory_fraction: 0.9}]"},
  }));
  const auto meaning = [&](const std::string& text) {
    const ClusterConfig config = read("model: m\n" + text);
    return encode_record(NodeSpec{.node = config.nodes[0], .shared = config.shared, .front = config.front});
  };
  CHECK(meaning(typed) == meaning(clean));
}

TEST_CASE_METHOD(ConfigFile, "a value that may not mean what its writer thinks gets a warning") {
  const auto [text, warning] = GENERATE(table<std::string, std::string>({
      {"api_key: ${KEY}", ":2: no variable is put"},
      {"name: \u201cbase\u201d", ":2: the curly quotes"},
      {"api_key:", ":2: api_key: it has no value"},
      {"tenants:\n  t:\n    key: k\n    adapters:",
       ":5: adapters: it has no value, so the tenant may use every"},
      {"adapter_dirs: a, b", ":2: adapter_dirs: this is one item"},
      {"api_key: '$x'\nnodes:\n- name: a\n  devices: cpu, cpu", ""},
  }));
  std::ostringstream log;
  const auto before = spdlog::default_logger();
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("test", std::make_shared<spdlog::sinks::ostream_sink_st>(log)));
  CHECK_NOTHROW(read("model: m\n" + text));
  spdlog::set_default_logger(before);
  CHECK_THAT(log.str(), Contains(warning));
  CHECK(log.str().empty() == warning.empty());
}

// Each line is a list of `copies` of the one before.
std::string repeated_by_aliases(int copies, int lines) {
  std::string text = "k0: &a0 x\n";
  for (int line = 1; line <= lines; ++line) {
    text += "k" + std::to_string(line) + ": &a" + std::to_string(line) + " [";
    for (int copy = 0; copy < copies; ++copy) text += "*a" + std::to_string(line - 1) + ",";
    text += "]\n";
  }
  return text;
}

TEST_CASE_METHOD(ConfigFile, "a mistake is refused with its line and its cause") {
  const auto [text, message] = GENERATE(table<std::string, std::string>({
      {"adaptors: {}", ":2: unknown key 'adaptors'; the nearest known key is 'adapters'"},
      {"nodes:\n  - name: a\n    Pol: 1GiB", ":4: unknown key 'Pol'; the nearest known key is 'pool'"},
      {"Model: other", ":2: Model: given twice"},
      {"name: caf\xE9", ":2: this is not UTF-8"},
      {"model: other", ":2: model: given twice"},
      {"nodes:\n  - name: a\n    pool: 1,5GiB", ":4: pool: '1,5GiB' is not a size"},
      {"nodes:\n  - name: a\n  - name: a", ":4: nodes: two nodes are named 'a'"},
      {"nodes: [{name: ../a}]", "can't name a node"},
      {"nodes: [{name: a, host: -oProxyCommand=x}]", "is not a host name"},
      {"nodes: [{name: a, devices: [gpu0]}]", "'gpu0' is not a device"},
      {"nodes: [{name: a}, {name: b, standby: true}]", "need the key 'autoscale'"},
      {"nodes: [{name: a}, {name: b, head: true}]", "several heads need the key 'etcd'"},
      {"nodes: [{name: a, head_port: 7001}]", "only a head with the key 'etcd' uses"},
      {"etcd: [127.0.0.1:2379]", ":2: etcd: '127.0.0.1:2379' is not the URL of one member"},
      {"etcd: http://a:2379,http://b:2379", "is not the URL of one member"},
      {"etcd: http://a:2379\netcd_tls: {authority: ca.pem}", "must list https:// URLs"},
      {"etcd: https://a:2379\netcd_tls: {key: k.pem}", "give both certificate and key"},
      {"store_bucket: adapters", "is not of the form s3://BUCKET/PREFIX"},
      {"api_key: !env KEY", ":2: the tag !env has no meaning"},
      {"max_context: 4.000", "is not a whole number"},
      {"grace: 1m30", "is not a time"},
      {"nodes: []", "list 1 to"},
      {"http: localhost", ":2: http: 'localhost' is not an address"},
      {"http: 127.0.0.1:70000", "is not an address"},
      {"tensor_parallel: 0", ":2: tensor_parallel: '0' is not a whole number"},
      {"adapters:\n  sql:", ":3: sql: expected one value"},
      {"adapters: {m: path}", "'m' names both the base model and an adapter"},
      {"autoscale: {max: 2, start: sbatch x, stop: [x]}", "start: expected a list"},
      {"api_key_env: TROUPE_TEST_UNSET", "TROUPE_TEST_UNSET is not set"},
      {"adapters:\n\ta: b\n\tc: d", "tabs or no-break spaces"},
      {"name: [a", "not valid YAML"},
      {"---\nmodel: n", "a second YAML document"},
      {"name: " + std::string(100'000, '['), "nested deeper than 16"},
      {"nodes: &loop [*loop]", ":2: an alias stands within its own value"},
      {repeated_by_aliases(10, 9), "more than 500000 values"},
      {repeated_by_aliases(1, 20), "nested deeper than 16"},
      {"name: &a " + std::string(1 << 20, 'x') +
           "\nssh_options: [*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a]",
       "16 MiB of text"},
      {"...\n,", "a stray ','"},
  }));
  CHECK_THROWS_WITH(read("model: m\n" + text), Contains("nodes.yaml") && Contains(message));
}

TEST_CASE_METHOD(ConfigFile, "a key in a variable may end with a line end") {
  setenv("TROUPE_TEST_KEY", "secret\r\n", 1);
  CHECK(read("model: m\napi_key_env: TROUPE_TEST_KEY").front.tenants.at(0).key == "secret");
}

TEST_CASE_METHOD(ConfigFile, "an empty file lacks the model") {
  CHECK_THROWS_WITH(read(""), Contains("'model' is required"));
}

TEST_CASE("devices form groups in the file's order, across nodes") {
  const NodeConfig a{.name = "a", .devices = {"cuda:0", "cuda:1", "cuda:2"}};
  NodeConfig b{.name = "b", .devices = {"cuda:0"}};
  const auto seats = form_groups({{.name = "head", .devices = {}}, a, b}, 2);
  CHECK(seats.at("a")[1].group == "a:0");
  CHECK_FALSE(seats.at("a")[1].spans_nodes);
  CHECK(seats.at("a")[2].group == "a+b:2");
  CHECK(seats.at("b")[0].group == "a+b:2");
  CHECK(seats.at("b")[0].index == 1);
  b.standby = true;
  CHECK_THROWS_WITH(form_groups({a, b}, 2), Contains("standby"));

  CHECK(devices_for_auto(a.devices, 2) == Texts{"cuda:0", "cuda:1"});
  CHECK(devices_for_auto(a.devices, 4) == a.devices);
  CHECK(devices_for_auto({"cpu"}, 2) == Texts{"cpu", "cpu"});
}

TEST_CASE("workers on one machine divide its cores and memory") {
  const NodeConfig head{.devices = {}};
  const NodeConfig two{.name = "a", .devices = {"cpu", "cpu"}};
  const NodeConfig fixed{
      .name = "b", .devices = {"cpu"}, .pool_bytes = 100, .host_cache_bytes = 50, .threads = 7};
  const NodeConfig gpu{.devices = {"cuda:0"}};
  const auto share = [&](const NodeConfig& node) {
    return share_of({node}, {head, two, fixed, gpu}, {12, 1600});
  };

  CHECK(share(two).workers.at(1).threads == 4);
  CHECK(share(two).workers.at(1).memory_fraction == Approx(0.5 / 3));
  CHECK(share(two).host_cache_bytes == 100);
  CHECK(share(fixed).workers.at(0).threads == 7);
  CHECK(share(fixed).workers.at(0).memory_fraction == 0);
  CHECK(share(fixed).host_cache_bytes == 50);
  CHECK(share(two).workers.at(0).first_core == 0);
  CHECK(share(two).workers.at(1).first_core == 3);  // 4 of the 15 threads come before it
  CHECK(share(fixed).workers.at(0).first_core == 6);
  CHECK(share(gpu).workers.at(0).memory_fraction == 0);
}

}  // namespace
}  // namespace troupe
