#include "tests/simulation/world/receipts.h"

#include "runtime/etcd/log.h"
#include "runtime/store/library.h"

namespace troupe::simulation {
namespace {

int64_t tokens_in(const client::Usage& usage) {
  int64_t tokens = 0;
  for (const client::UsageRow& row : usage.rows) tokens += row.generated_tokens;
  return tokens;
}

// All that the heads must have alike, and the counts that each works out for itself.
std::string rows_of(Database& database) {
  std::string text;
  const auto add = [&](const std::string& table) {
    const auto columns = database.texts("SELECT 'quote(' || name || ')' FROM pragma_table_info(?)", table);
    for (const std::string& row :
         database.texts(fmt::format("SELECT {} FROM {} {} ORDER BY 1", fmt::join(columns, " || ' ' || "),
                                    table, table == "contents" ? "WHERE uses != 0" : "")))
      text += row + '\n';
  };
  for (const std::string& table : shared_tables()) add(table);
  add("contents");
  return text + std::to_string(read_totals(database).names);
}

}  // namespace

void Receipts::ask_for_usage(const client::Client& client) {
  client.usage({}, [this](Result<client::Usage> usage) {
    if (usage.ok()) tokens_ = std::max(tokens_, tokens_in(usage.value()));
  });
}

void Receipts::check(const client::Client& client, const std::vector<std::string>& names) {
  std::set<std::string> made;
  auto trail =
      cluster_.await<client::AuditTrail>([&](auto done) { client.audit_trail({.limit = 1000}, done); });
  for (const client::AuditLine& line : trail.value().lines) {
    require(made.insert(line.via).second, "{} was made twice", line.via);
    require(!refused_.contains(line.via), "{} was refused, and yet made", line.via);
  }
  for (const std::string& change : acknowledged_) require(made.contains(change), "{} is lost", change);

  const int64_t tokens =
      tokens_in(cluster_.await<client::Usage>([&](auto done) { client.usage({}, done); }).value());
  require(tokens >= tokens_, "the usage has fallen from {} tokens to {}", tokens_, tokens);
  tokens_ = tokens;
  for (const std::string& name : names) check_versions(client, name);
}

void Receipts::check_versions(const client::Client& client, const std::string& name) {
  auto history =
      cluster_.await<client::AdapterHistory>([&](auto done) { client.adapter_history(name, done); });
  if (!history.ok() && history.failure().kind == FailureKind::not_found) return;
  std::vector<std::pair<std::shared_ptr<Answer>, std::string>> answers;
  for (const client::Adapter& version : history.value().versions)
    answers.emplace_back(
        cluster_.generate(client, toy_request(fmt::format("{}@{}", name, version.version), 2, 1)),
        version.fingerprint);
  for (const auto& [answer, fingerprint] : answers) {
    cluster_.await(answer);
    require(!answer->failure && answer->fingerprint == fingerprint, "{} does not answer: {}",
            answer->request.model.name, answer->failure.value_or(Failure{}).message);
  }
}

void Receipts::check_disks(const std::set<std::string>& heads) const {
  const auto catalogue_of = [&](const std::string& head) -> Catalogue& {
    return cluster_.hosts.at(head).cast->library().store().catalogue();
  };
  const auto all_follow = [&] {
    return std::ranges::all_of(heads, [&](const std::string& head) {
      return catalogue_of(head).look_up(etcd::read_tip).text() ==
             cluster_.etcd.entries.at(etcd::kTipKey).value;
    });
  };
  for (int waited = 0; !all_follow(); ++waited) {
    require(waited < 50, "a head does not catch up");
    cluster_.world.run_for(100ms);
  }
  const std::string rows = catalogue_of(*heads.begin()).scan(rows_of);
  for (const std::string& head : heads) {
    require(catalogue_of(head).scan(rows_of) == rows, "the catalogue of {} differs", head);
    const Store& store = cluster_.hosts.at(head).cast->library().store();
    for (const std::string& content : store.named_outside_bucket())
      require(!store.lacks(content), "{} lacks content {:.6}", head, content);
  }
}

}  // namespace troupe::simulation
