#include "test_cluster.h"

#include <future>
#include <thread>

#include "cluster/keys/authority.h"
#include "runtime/common/json.h"

namespace troupe::test {
namespace {

const Json& reference_of(const std::string& adapter) {
  static const Json answers = read_json_object(source_path("tests/data/answers/llama.json"));
  return answers.at(adapter);
}

}  // namespace

client::Credentials make_credentials(const TempFolder& folder) {
  const Identity own = Authority(folder.path() / "ca.pem", folder.path() / "ca.key").issue("test");
  return {folder.path() / "ca.pem", folder.write("own.pem", own.certificate),
          folder.write("own.key", own.key)};
}

std::string adapter_path(const std::string& name) { return source_path("tests/data/adapters/llama/" + name); }

client::Request reference_request(const std::string& model, const std::string& reference) {
  const Json& sample = reference_of(reference.empty() ? model : reference)["cases"][0];
  return {.model = {model},
          .prompt = {sample["text"]},
          .sampling = {.temperature = 0},
          .max_tokens = sample["tokens"].size(),
          .ignore_eos = true};
}

bool matches_reference(const client::Completion& answer, const std::string& reference) {
  const Json& sample = reference_of(reference)["cases"][0];
  const float tolerance = reference_of(reference)["tolerance"];
  if (answer.tokens.size() != sample["tokens"].size() || answer.start.prompt_token_ids != sample["prompt"])
    return false;
  for (size_t i = 0; i < answer.tokens.size(); ++i) {
    const client::Piece& piece = answer.tokens[i].piece;
    if (piece.id != sample["tokens"][i] ||
        std::abs(piece.logprob - sample["logprobs"][i].get<float>()) > tolerance)
      return false;
  }
  return true;
}

client::Request long_request(const std::string& model, int n) {
  return {.model = {model},
          .prompt = {"The troupe came"},
          .sampling = {.seed = 7},
          .max_tokens = 1500,
          .ignore_eos = true,
          .n = n};
}

void wait_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) FAIL("the condition never came true");
    std::this_thread::sleep_for(20ms);
  }
}

client::Failure failure_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const client::Error& error) {
    return error.failure();
  }
  FAIL("the call did not fail");
  return {};
}

client::Failure failure_in(Network& network, const std::string& peer, wire::Body question) {
  std::promise<wire::Answer> answer;
  const std::shared_ptr<Threads> thread = start_threads(1);
  network.ask(peer, std::move(question), kPatience, thread,
              [&](wire::Answer& given) { answer.set_value(given); });
  const wire::Answer given = answer.get_future().get();
  thread->finish();
  return std::get<wire::Failure>(given);
}

TestCluster::TestCluster(const std::vector<std::string>& workers, const Edit& edit_head)
    : credentials(make_credentials(folder)) {
  head_port = start("head", edit_head).port();
  for (const std::string& name : workers) start(name);
}

NodeSettings TestCluster::settings(const std::string& name) const {
  NodeSettings node{.name = name,
                    .credentials = credentials,
                    .head_addresses = {{"127.0.0.1", head_port}},
                    .model_folder = source_path("tests/data/models/llama"),
                    .model_name = "base"};
  node.peer_timeout = 60s;  // a busy machine is not a dead one
  if (name == "head") {
    node.port = head_port;
    node.head = HeadSettings{folder.path() / "store", {folder.path() / "shelf"}};
  } else {
    node.workers = {{.threads = 1, .pool_bytes = 32 << 20}};
  }
  return node;
}

Node& TestCluster::start(const std::string& name, const Edit& edit) {
  NodeSettings chosen = settings(name);
  chosen.on_stop = [this] { ++stops; };
  if (edit) edit(chosen);
  Node& node = *(nodes_[name] = std::make_unique<Node>(std::move(chosen)));
  REQUIRE(node.wait_until_ready(kPatience));
  return node;
}

client::Client TestCluster::connect(const std::string& front) const {
  return client::Client(client::Endpoint{{{"127.0.0.1", nodes_.at(front)->port()}}, credentials});
}

void TestCluster::add(const std::vector<std::string>& adapters) const {
  for (const std::string& name : adapters)
    nodes_.at("head")->client().add_adapter({name, adapter_path(name)});
}

client::NodeStatus TestCluster::status_of(const std::string& name) const {
  for (const client::NodeStatus& node : nodes_.at("head")->client().status().nodes) {
    if (node.name == name) return node;
  }
  return {.state = client::NodeState::down};
}

}  // namespace troupe::test
