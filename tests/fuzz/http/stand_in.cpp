#include "tests/fuzz/http/stand_in.h"

#include <algorithm>
#include <utility>

namespace troupe::client {
namespace {

std::optional<Failure> scripted_failure(Connection& cluster) {
  if (++cluster.messages != cluster.script.fail_at) return std::nullopt;
  constexpr const char* kFields[] = {"model", "prompt", "name", "source", ""};
  const size_t choice = cluster.script.answer.size();
  const auto kind = static_cast<FailureKind>(choice % static_cast<int>(FailureKind::internal));
  return Failure{kind, Connection::kFailureMessage, kFields[choice % std::size(kFields)]};
}

template <class T>
void answer(Connection& cluster, Callback<T> done, T value) {
  cluster.post([&cluster, done = std::move(done), value = std::move(value)] {
    const auto failure = scripted_failure(cluster);
    done(failure ? Result<T>(*failure) : Result<T>(value));
  });
}

std::vector<Token> cut_into_tokens(const std::string& text, size_t most, int alternatives) {
  std::vector<Token> tokens;
  const size_t step = text.size() / most + 1;
  for (size_t at = 0; at == 0 || at < text.size(); at += step) {
    const std::string part = text.substr(at, step);
    const Piece piece{static_cast<TokenId>(at), part, part, part.starts_with('<'), -0.5F * at};
    tokens.push_back({piece, part, std::vector(alternatives, piece)});
  }
  return tokens;
}

// In the order that generation.h promises, and few enough to keep the fuzzer fast.
std::vector<Update> updates_for(const Request& request, const Connection& cluster) {
  const size_t most = cluster.generations > 2 || request.n > 2 ? 1 : 8;
  const auto prompt = cut_into_tokens(request.prompt.text, most, request.top_logprobs);
  auto tokens = cut_into_tokens(cluster.script.answer, most, request.top_logprobs);
  tokens.resize(std::min<size_t>(tokens.size(), request.max_tokens.value_or(most)));
  const char* fingerprint = cluster.script.replaced && cluster.generations == 2 ? "new" : "old";

  std::vector<Update> updates;
  for (int choice = 0; choice < request.n; ++choice) {
    updates.push_back({choice, Start{fingerprint, std::vector<TokenId>(prompt.size(), 5), 7}});
    const size_t first = updates.size() - (tokens.empty() ? 1 : 0);
    for (const Token& token : tokens) updates.push_back({.choice = choice, .tokens = {token}});
    if (request.score_prompt) updates[first].prompt = prompt;
    updates.back().finish = Finish{static_cast<FinishReason>(tokens.size() % 4), "stop",
                                   static_cast<int>(prompt.size()), 0, static_cast<int>(tokens.size())};
    if (request.output != Output::tokens) updates.back().finish->values.assign(1 + prompt.size(), -0.5F);
  }
  updates.back().last = true;
  return updates;
}

Adapter adapter_named(const std::string& name) { return {name, 1, "old", name, 100, 1, {"a warning"}}; }

}  // namespace

Generation::Generation(std::weak_ptr<Connection> connection, uint64_t id)
    : connection_(std::move(connection)), id_(id) {}

void Generation::cancel() const { connection_.lock()->running.erase(id_); }

Client::Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

void Client::abandon() const {}

// NOLINTBEGIN(performance-unnecessary-value-param): the signatures are the real client's

Client Client::on_behalf_of(Caller) const { return *this; }

Generation Client::generate(Request request, std::function<void(Update)> on_update) const {
  Connection& cluster = *connection_;
  const uint64_t id = ++cluster.generations;
  cluster.running.insert(id);
  for (Update& update : updates_for(request, cluster)) {
    cluster.post([&cluster, id, on_update, update = std::move(update)]() mutable {
      if (!cluster.running.contains(id)) return;
      if (auto failure = scripted_failure(cluster)) update = {.failure = std::move(failure), .last = true};
      if (update.last) cluster.running.erase(id);
      on_update(std::move(update));
    });
  }
  return {connection_, id};
}

void Client::steer(Steering order, Callback<Steered> done) const {
  answer(*connection_, done,
         Steered{order.action != SteeringAction::resume, static_cast<int>(order.ids.size())});
}

void Client::tokenize(Model, Prompt prompt, bool with_pieces, Callback<Tokenized> done) const {
  Tokenized result{.max_context = 2048};
  for (const Token& token : cut_into_tokens(prompt.chat ? prompt.chat->messages : prompt.text, 8, 0)) {
    result.token_ids.push_back(token.piece.id);
    if (with_pieces) result.pieces.push_back(token.piece);
  }
  answer(*connection_, done, result);
}

void Client::detokenize(Model, std::vector<TokenId> ids, bool, Callback<std::string> done) const {
  answer(*connection_, done, std::string(ids.begin(), ids.end()));
}

void Client::model_info(Model model, Callback<ModelInfo> done) const {
  ModelInfo info{.name = model.name, .base = "base", .max_context = 2048};
  if (!model.name.empty()) info.adapter = adapter_named(model.name);
  answer(*connection_, done, info);
}

void Client::upload_adapter(NewAdapter adapter, std::vector<FileView>, Callback<Adapter> done) const {
  add_adapter(std::move(adapter), std::move(done));
}

void Client::add_adapter(NewAdapter adapter, Callback<Adapter> done) const {
  answer(*connection_, done, adapter_named(adapter.name));
}

void Client::roll_back_adapter(std::string name, int, Callback<Adapter> done) const {
  answer(*connection_, done, adapter_named(name));
}

void Client::split_traffic(std::string name, std::vector<VersionWeight>,
                           Callback<AdapterHistory> done) const {
  adapter_history(std::move(name), std::move(done));
}

void Client::annotate_adapter(std::string name, int, std::string, Callback<Adapter> done) const {
  answer(*connection_, done, adapter_named(name));
}

void Client::remove_adapter(std::string, Callback<Done> done) const { answer(*connection_, done, Done{}); }

void Client::list_adapters(AdapterQuery query, Callback<AdapterPage> done) const {
  AdapterPage page{{adapter_named(query.after + "a"), adapter_named(query.after + "b")}};
  if (query.after.empty()) page.next = "b";
  answer(*connection_, done, page);
}

void Client::adapter_history(std::string name, Callback<AdapterHistory> done) const {
  answer(*connection_, done, AdapterHistory{{adapter_named(name)}, 1});
}

void Client::change_tenant(TenantAction, Tenant tenant, Callback<std::string> done) const {
  answer(*connection_, done, tenant.key);
}

// Within the call, since the front also asks from a thread of its own.
void Client::list_tenants(uint64_t, Callback<TenantList> done) const { done(TenantList{.revision = 1}); }

void Client::usage(UsageQuery query, Callback<Usage> done) const {
  answer(*connection_, done, Usage{{{query.tenant, connection_->script.answer, query.since}}});
}

void Client::audit_trail(AuditQuery query, Callback<AuditTrail> done) const {
  answer(*connection_, done, AuditTrail{{{.subject = query.subject, .detail = connection_->script.answer}}});
}

void Client::status(StatusQuery, Callback<Status> done) const {
  const std::string& name = connection_->script.answer;
  const WorkerStatus worker{.device = "cpu", .adapters = {{"old", name}}, .running_adapters = {name}};
  const NodeStatus node{.name = "a", .state = NodeState::ready, .workers = {worker}};
  answer(*connection_, done, Status{.healthy = true, .nodes = {node}});
}

// NOLINTEND(performance-unnecessary-value-param)

}  // namespace troupe::client
