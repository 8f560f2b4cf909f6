#include "troupe/client.h"

#include <pwd.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <array>
#include <future>

#include "actors/client/connection.h"

namespace troupe::client {
namespace {

// The blocking form of a call, which `start` makes with a callback.
template <class T>
T blocking(const std::function<void(Callback<T>)>& start) {
  forbid_in_callback();
  const auto outcome = std::make_shared<std::promise<Result<T>>>();
  start([outcome](Result<T> result) { outcome->set_value(std::move(result)); });
  return std::move(outcome->get_future().get().value());
}

std::shared_ptr<Connection> connect(const Endpoint& endpoint) {
  // With its gateway gone, the client's calls would wait for ever.
  const auto on_crash = [](const std::string& cause) {
    spdlog::critical("Troupe's client can't go on: {}", cause);
    std::terminate();
  };
  return std::make_shared<Connection>(
      start_caf({endpoint.credentials, std::chrono::seconds(10), /*threads=*/1, on_crash}),
      endpoint.addresses);
}

std::shared_ptr<const Caller> this_user() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> texts{};
  getpwuid_r(getuid(), &entry, texts.data(), texts.size(), &found);
  return std::make_shared<const Caller>(
      Caller{.user = found ? found->pw_name : std::to_string(getuid()), .via = "client library"});
}

// Sends an adapter's files a chunk at a time, each when the one before has arrived, and then registers it.
struct Upload {
  static constexpr size_t kChunkBytes = 512 << 10;

  std::shared_ptr<Connection> connection;
  std::vector<FileView> files;
  wire::AddAdapter order;
  Callback<Adapter> done;
  size_t file = 0;
  size_t offset = 0;
  uint64_t sent = 0;

  static void go_on(const std::shared_ptr<Upload>& upload) {
    auto& [connection, files, order, done, file, offset, sent] = *upload;
    if (file == files.size()) return connection->ask(wire::ToStore(std::move(order)), std::move(done));
    wire::UploadChunk chunk{order.upload,
                            sent,
                            {files[file].name, std::string(files[file].bytes.substr(offset, kChunkBytes))},
                            order.caller};
    sent += chunk.part.bytes.size();
    offset += chunk.part.bytes.size();
    if (offset == files[file].bytes.size()) {
      ++file;
      offset = 0;
    }
    connection->ask<Done>(wire::ToStore(std::move(chunk)), [upload](const Result<Done>& arrived) {
      if (!arrived.ok()) return upload->done(arrived.failure());
      go_on(upload);
    });
  }
};

}  // namespace

Generation::Generation(std::weak_ptr<Connection> connection, uint64_t id)
    : connection_(std::move(connection)), id_(id) {}

void Generation::cancel() const {
  if (const auto connection = connection_.lock()) connection->subscribers()->cancel(id_);
}

Client::Client(std::shared_ptr<Connection> connection)
    : connection_(std::move(connection)), caller_(this_user()) {}

Client::Client(const Endpoint& endpoint) : Client(attempt([&] { return connect(endpoint); }).value()) {
  // Any question will do to find out now whether a front can be reached.
  blocking<int>([&](Callback<int> done) { connection_->ask(wire::CountRequests{}, std::move(done)); });
}

Client Client::on_behalf_of(Caller caller) const {
  if (caller.user.empty()) caller.user = caller_->user;
  if (caller.via.empty()) caller.via = caller_->via;
  caller.call = connection_->unique_id();
  Client other = *this;
  other.caller_ = std::make_shared<const Caller>(std::move(caller));
  return other;
}

void Client::abandon() const {
  if (caller_->call != 0) connection_->send(wire::Abandon{caller_->call});
}

Generation Client::generate(Request request, std::function<void(Update)> on_update) const {
  if (!caller_->tenant.empty()) {
    request.tenant = caller_->tenant;
    request.tenant_weight = caller_->weight;
  }
  const uint64_t id = connection_->subscribers()->add(request.n, std::move(on_update));
  connection_->ask<Done>(wire::Generate{id, std::move(request), *caller_},
                         [id, subscribers = connection_->subscribers()](const Result<Done>& taken) {
                           if (!taken.ok()) subscribers->dispatch(id, {.failure = taken.failure()});
                         });
  return {connection_, id};
}

void Client::steer(Steering order, Callback<Steered> done) const {
  if (!caller_->tenant.empty()) order.tenant = caller_->tenant;
  connection_->ask(std::move(order), std::move(done));
}

Steered Client::steer(Steering order) const {
  return blocking<Steered>([&](auto done) { steer(std::move(order), done); });
}

void Client::tokenize(Model model, Prompt prompt, bool with_pieces, Callback<Tokenized> done) const {
  connection_->ask(wire::Tokenize{std::move(model), std::move(prompt), with_pieces, *caller_},
                   std::move(done));
}

Tokenized Client::tokenize(Model model, Prompt prompt, bool with_pieces) const {
  return blocking<Tokenized>(
      [&](auto done) { tokenize(std::move(model), std::move(prompt), with_pieces, done); });
}

void Client::detokenize(Model model, std::vector<TokenId> ids, bool skip_special,
                        Callback<std::string> done) const {
  connection_->ask(wire::Detokenize{std::move(model), std::move(ids), skip_special, *caller_},
                   std::move(done));
}

std::string Client::detokenize(Model model, std::vector<TokenId> ids, bool skip_special) const {
  return blocking<std::string>(
      [&](auto done) { detokenize(std::move(model), std::move(ids), skip_special, done); });
}

void Client::model_info(Model model, Callback<ModelInfo> done) const {
  connection_->ask(wire::DescribeModel{std::move(model), *caller_}, std::move(done));
}

ModelInfo Client::model_info(Model model) const {
  return blocking<ModelInfo>([&](auto done) { model_info(std::move(model), done); });
}

void Client::add_adapter(NewAdapter adapter, Callback<Adapter> done) const {
  upload_adapter(std::move(adapter), {}, std::move(done));
}

void Client::upload_adapter(NewAdapter adapter, std::vector<FileView> files, Callback<Adapter> done) const {
  const auto own = std::make_shared<const std::vector<File>>(std::exchange(adapter.files, {}));
  for (const File& file : *own) files.push_back({file.name, file.bytes, own});
  wire::AddAdapter order{std::move(adapter), files.empty() ? 0 : connection_->unique_id(), *caller_};
  Upload::go_on(
      std::make_shared<Upload>(Upload{connection_, std::move(files), std::move(order), std::move(done)}));
}

Adapter Client::add_adapter(NewAdapter adapter) const {
  return blocking<Adapter>([&](auto done) { add_adapter(std::move(adapter), done); });
}

void Client::roll_back_adapter(std::string name, int version, Callback<Adapter> done) const {
  connection_->ask(wire::ToStore(wire::RollBack{std::move(name), version, *caller_}), std::move(done));
}

Adapter Client::roll_back_adapter(std::string name, int version) const {
  return blocking<Adapter>([&](auto done) { roll_back_adapter(std::move(name), version, done); });
}

void Client::split_traffic(std::string name, std::vector<VersionWeight> weights,
                           Callback<AdapterHistory> done) const {
  connection_->ask(wire::ToStore(wire::SplitTraffic{std::move(name), std::move(weights), *caller_}),
                   std::move(done));
}

AdapterHistory Client::split_traffic(std::string name, std::vector<VersionWeight> weights) const {
  return blocking<AdapterHistory>(
      [&](auto done) { split_traffic(std::move(name), std::move(weights), done); });
}

void Client::annotate_adapter(std::string name, int version, std::string note, Callback<Adapter> done) const {
  connection_->ask(wire::ToStore(wire::Annotate{std::move(name), version, std::move(note), *caller_}),
                   std::move(done));
}

Adapter Client::annotate_adapter(std::string name, int version, std::string note) const {
  return blocking<Adapter>(
      [&](auto done) { annotate_adapter(std::move(name), version, std::move(note), done); });
}

void Client::remove_adapter(std::string name, Callback<Done> done) const {
  connection_->ask(wire::ToStore(wire::RemoveAdapter{std::move(name), *caller_}), std::move(done));
}

void Client::remove_adapter(std::string name) const {
  blocking<Done>([&](auto done) { remove_adapter(std::move(name), done); });
}

void Client::list_adapters(AdapterQuery query, Callback<AdapterPage> done) const {
  connection_->ask(wire::ToStore(wire::ListAdapters{std::move(query), *caller_}), std::move(done));
}

AdapterPage Client::list_adapters(AdapterQuery query) const {
  return blocking<AdapterPage>([&](auto done) { list_adapters(std::move(query), done); });
}

void Client::adapter_history(std::string name, Callback<AdapterHistory> done) const {
  connection_->ask(wire::ToStore(wire::GetHistory{std::move(name)}), std::move(done));
}

AdapterHistory Client::adapter_history(std::string name) const {
  return blocking<AdapterHistory>([&](auto done) { adapter_history(std::move(name), done); });
}

void Client::change_tenant(TenantAction action, Tenant tenant, Callback<std::string> done) const {
  connection_->ask(wire::ToAccounts(wire::ChangeTenant{action, std::move(tenant), *caller_}),
                   std::move(done));
}

std::string Client::change_tenant(TenantAction action, Tenant tenant) const {
  return blocking<std::string>([&](auto done) { change_tenant(action, std::move(tenant), done); });
}

void Client::list_tenants(uint64_t known_revision, Callback<TenantList> done) const {
  connection_->ask(wire::ToAccounts(wire::ListTenants{known_revision}), std::move(done));
}

TenantList Client::list_tenants() const {
  return blocking<TenantList>([&](auto done) { list_tenants(0, done); });
}

void Client::usage(UsageQuery query, Callback<Usage> done) const {
  connection_->ask(wire::ToAccounts(wire::AskUsage{std::move(query), *caller_}), std::move(done));
}

Usage Client::usage(UsageQuery query) const {
  return blocking<Usage>([&](auto done) { usage(std::move(query), done); });
}

void Client::audit_trail(AuditQuery query, Callback<AuditTrail> done) const {
  connection_->ask(wire::ToAccounts(wire::AskAudit{std::move(query), *caller_}), std::move(done));
}

AuditTrail Client::audit_trail(AuditQuery query) const {
  return blocking<AuditTrail>([&](auto done) { audit_trail(std::move(query), done); });
}

void Client::status(StatusQuery query, Callback<Status> done) const {
  connection_->ask(query, std::move(done));
}

Status Client::status(StatusQuery query) const {
  return blocking<Status>([&](auto done) { status(query, done); });
}

void Client::drain(std::string node, Callback<Done> done) const {
  connection_->ask(wire::ToScheduler(wire::Drain{std::move(node)}), std::move(done));
}

void Client::drain(std::string node) const {
  blocking<Done>([&](auto done) { drain(std::move(node), done); });
}

void Client::shut_down(std::chrono::milliseconds grace, Callback<Done> done) const {
  connection_->ask(wire::ToScheduler(wire::ShutDown{grace.count()}), std::move(done));
}

void Client::shut_down(std::chrono::milliseconds grace) const {
  blocking<Done>([&](auto done) { shut_down(grace, done); });
}

}  // namespace troupe::client
