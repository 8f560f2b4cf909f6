#include "actors/head/accounts.h"

#include "actors/head/publisher.h"
#include "actors/tenancy/tenant.h"
#include "runtime/common/sha256.h"
#include "runtime/store/ledger.h"

namespace troupe {
namespace {

constexpr int kMaxAuditLines = 1000;

client::Tenant to_tenant(const StoredTenant& stored) {
  client::Tenant tenant = tenant_with_settings(Json::parse(stored.settings));
  tenant.name = stored.name;
  tenant.key_hash = stored.key_hash;
  tenant.revision = std::hash<std::string>()(stored.settings) | 1;
  return tenant;
}

class Accounts final : public Recipient<wire::ToAccounts> {
 public:
  Accounts(Network& network, std::shared_ptr<Library> library)
      : Recipient(network), library_(std::move(library)) {
    for (const StoredTenant& stored : ledger_.tenants()) tenants_[stored.name] = to_tenant(stored);
  }

  void on(const Sender& from, const wire::ListTenants& question) {
    client::TenantList list{revision_};
    if (question.known_revision != revision_) {
      for (const auto& [name, tenant] : tenants_) list.tenants.push_back(tenant);
    }
    network.answer(from, std::move(list));
  }

  void on(const Sender& from, wire::ChangeTenant order) {
    using enum client::TenantAction;
    client::Tenant& tenant = order.tenant;
    const bool sets_key = order.action == add || order.action == rekey;
    if (sets_key && tenant.key.empty()) tenant.key = make_api_key();
    if (sets_key) check_key(tenant);
    if (order.action == add || order.action == update) check_settings(tenant);
    check_storable(tenant);
    const std::string key = sets_key ? std::exchange(tenant.key, {}) : "";
    const StoredTenant stored{tenant.name, sha256_hex(key), settings_json(tenant).dump()};

    const auto write = [=, this, action = order.action, seen = tenant.revision,
                        author = author_of(order.caller)] {
      if (action == update && seen != 0) require_unchanged(stored.name, seen);
      if (action == add) ledger_.add_tenant(stored, author);
      if (action == update) ledger_.set_settings(stored.name, stored.settings, author);
      if (action == rekey) ledger_.set_key(stored.name, stored.key_hash, author);
      if (action == remove) ledger_.remove_tenant(stored.name, author);
      return Done{};
    };
    offload<Done>(*writer_, write, on_behalf_of<Done>(from, [=, this, action = order.action](Done&) {
      // A front asks about each key that is new to it, so only a change that takes rights away must wait.
      const bool takes_away = action != add || tenants_.empty();
      apply(action, to_tenant(stored));
      const auto old_leases =
          std::chrono::ceil<Milliseconds>(began_ + client::kTenantLeaseWithoutHead - now());
      after(std::max(takes_away ? client::kTenantLease : 0ms, old_leases),
            [=, this] { network.answer(from, key); });
    }));
  }

  void on(const Sender& from, const wire::ReportUsage& report) {
    std::vector<StoredUsage> rows;
    for (const auto& [tenant, adapter, hour, requests, prompt, cached, generated] : report.rows)
      rows.push_back({tenant, adapter, hour, requests, prompt, cached, generated});
    const auto write = [this, reporter = report.reporter, sequence = report.sequence,
                        rows = std::move(rows)] {
      ledger_.add_usage(reporter, sequence, rows);
      return Done{};
    };
    offload<Done>(*writer_, write, answering<Done>(from));
  }

  void on(const Sender& from, const wire::AskUsage& question) {
    const auto read = [this, query = question.query] {
      client::Usage usage;
      for (const auto& [tenant, adapter, hour, requests, prompt, cached, generated] :
           ledger_.usage({query.tenant, query.adapter, query.since, query.until, query.by_hour}))
        usage.rows.push_back({tenant, adapter, hour, requests, prompt, cached, generated});
      return usage;
    };
    reader_.run<client::Usage>({errands_.open(from.peer, question.caller)}, read,
                               answering<client::Usage>(from));
  }

  void on(const Sender& from, const wire::AskAudit& question) {
    if (question.query.limit < 1 || question.query.limit > kMaxAuditLines)
      throw Error(ErrorKind::invalid, fmt::format("limit must be from 1 to {}", kMaxAuditLines), "limit");
    const auto read = [this, query = question.query] {
      client::AuditTrail trail;
      for (const auto& [id, time, who, via, action, subject, detail] :
           ledger_.audit(query.subject, query.before, query.limit))
        trail.lines.push_back({id, time, who, via, action, subject, detail});
      return trail;
    };
    reader_.run<client::AuditTrail>({lasting_errand(question.caller)}, read,
                                    answering<client::AuditTrail>(from));
  }

  void on(const Sender& from, wire::Abandon order) { errands_.drop_call(from.peer, order.call); }

 private:
  // On the writer's thread, so that no change comes between.
  void require_unchanged(const std::string& name, uint64_t seen) const {
    for (const StoredTenant& each : ledger_.tenants()) {
      if (each.name == name && to_tenant(each).revision != seen)
        fail(ErrorKind::conflict, "tenant '{}' was changed meanwhile; try again", name);
    }
  }

  void receive(const Sender& from, wire::ToAccounts& message) override {
    errands_.tidy();
    unpack(*this, from, message);
  }

  void apply(client::TenantAction action, client::Tenant given) {
    client::Tenant& tenant = tenants_[given.name];
    if (action == client::TenantAction::update) given.key_hash = tenant.key_hash;
    if (action == client::TenantAction::rekey) {
      tenant.key_hash = given.key_hash;
    } else if (action == client::TenantAction::remove) {
      tenants_.erase(given.name);
    } else {
      tenant = std::move(given);
    }
    revision_ = network.platform().random();
  }

  const std::shared_ptr<Library> library_;
  Ledger ledger_{library_->store().catalogue()};
  const Instant began_ = now();
  std::map<std::string, client::Tenant> tenants_;
  uint64_t revision_ = network.platform().random();  // random, since a store may be restored from a backup
  Errands errands_;
  FairThreads reader_{*this, 1};
  const std::unique_ptr<Threads> writer_ = start_threads(1);
};

}  // namespace

std::unique_ptr<Recipient<wire::ToAccounts>> start_accounts(Network& network,
                                                            std::shared_ptr<Library> library) {
  return std::make_unique<Accounts>(network, std::move(library));
}

}  // namespace troupe
