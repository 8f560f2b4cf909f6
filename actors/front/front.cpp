#include "actors/front/front.h"

#include <algorithm>
#include <functional>
#include <set>

#include "actors/front/lane.h"
#include "actors/front/names.h"
#include "actors/front/tokenizers.h"
#include "actors/front/transcript.h"
#include "actors/front/usage_meter.h"
#include "actors/head/roster.h"
#include "actors/protocol/process_names.h"
#include "actors/protocol/versions.h"
#include "runtime/common/sha256.h"
#include "runtime/policy/waiting_limit.h"

namespace troupe {
namespace {

constexpr Milliseconds kStatusTime = 3s;
constexpr Milliseconds kTenantsTime = 1s;  // for which a stored key may keep a request waiting

client::NodeStatus down_status(const wire::Member& member) {
  return {member.name,           member.address.host,        member.address.port, member.pid,
          wire::NodeState::down, member.peer == wire::kHead, member.front};
}

// From 0 to 1, and the same on every front.
double lot_of(const std::string& adapter, const std::string& user) {
  const Sha256 hash = sha256(adapter + '\0' + user);
  return (hash[0] << 16 | hash[1] << 8 | hash[2]) / double{1 << 24};
}

class Front final : public Recipient<wire::ToFront> {
 public:
  Front(Network& network, Transfers& transfers, FrontSettings settings)
      : Recipient(network),
        settings_(std::move(settings)),
        names_(*this, {{settings_.base.name}, settings_.base.vocab}, settings_.peer_timeout),
        tokenizers_(*this, transfers, settings_.text),
        max_context_(settings_.base.max_context) {
    const auto listener = [this](const GroupKey& key, bool stopped_waiting, bool ended) {
      post([=, this] { count_down(key, stopped_waiting, ended); });
    };
    lanes_.resize(std::clamp(network.platform().cores() / 4, 2, 8));
    for (auto& lane : lanes_) lane = std::make_unique<Lane>(network, listener);
    every(1s, [this] {
      roster_.clear_loads();
      errands_.tidy();
    });
    every(Names::kWatchPeriod, [this] { names_.watch(); });
  }

  // Tokens go straight to the lanes, so that no call waits behind them.
  void deliver(const Sender& from, wire::ToFront message) override {
    if (auto* step = std::get_if<wire::Step>(&message)) return on(from, std::move(*step));
    Recipient::deliver(from, std::move(message));
  }

  void on(const Sender& from, wire::Step step) const {
    std::vector<std::vector<wire::Progress>> parts(lanes_.size());
    for (wire::Progress& progress : step.progress)
      parts[lane_of(progress.request)].push_back(std::move(progress));
    for (size_t lane = 0; lane < parts.size(); ++lane) {
      if (!parts[lane].empty()) lanes_[lane]->advance(from.peer, std::move(parts[lane]));
    }
  }

  void notify(const LostPeer& lost) override {
    Recipient::notify(lost);
    for (const auto& lane : lanes_) lane->notify(lost);
  }

  // From clients.

  void on(const Sender& from, wire::Generate order) {
    check_limits(order.request);
    if (closed_) fail(ErrorKind::unavailable, "this node is stopping");
    const GroupKey key(from.peer, order.generation);
    if (groups_.contains(key)) refuse("generation {} is already running", order.generation);
    waiting_.admit(order.request.tenant, order.request.n);
    network.answer(from, Done{});

    Group& group = groups_[key];
    group.request = std::move(order.request);
    order.caller.tenant = group.request.tenant;
    order.caller.weight = group.request.tenant_weight;
    order.caller.call = network.unique_id();  // its caller's other prompts go on without it
    group.errand = std::make_shared<Errand>(Errand{std::move(order.caller)});
    group.waiting = group.request.n;
    // Below 2^53, so that it survives a JSON reader that has only doubles.
    if (!group.request.sampling.seed) group.request.sampling.seed = network.platform().random() >> 12;
    names_.resolve(group.errand, group.request.model, group.request.blend,
                   step_of<wire::Versions>(key, &Front::resolved));
  }

  void on(const Sender& from, wire::Cancel order) { cancel({from.peer, order.generation}); }

  void on(const Sender& from, wire::Abandon order) {
    for (const ErrandPointer& errand : errands_.drop_call(from.peer, order.call)) tell_head_of_drop(*errand);
  }

  void on(const Sender& from, const wire::Tokenize& question) {
    check_limits(question.prompt);
    const auto answer = on_behalf_of<client::Tokenized>(from, [=, this](client::Tokenized& result) {
      result.max_context = max_context_;
      network.answer(from, std::move(result));
    });
    const ErrandPointer errand = open_errand(from, question.caller);
    with_model(from, errand, question.model, [=, this](const wire::Version&, const TextPointer& text) {
      tokenizers_.encode(errand, text, question.prompt, question.with_pieces, answer);
    });
  }

  void on(const Sender& from, const wire::Detokenize& question) {
    const ErrandPointer errand = open_errand(from, question.caller);
    with_model(from, errand, question.model,
               [=, this](const wire::Version& version, const TextPointer& text) {
                 for (const client::TokenId id : question.tokens) {
                   if (id >= 0 && id < std::max(version.vocab, text->vocabulary_size())) continue;
                   throw Error(ErrorKind::invalid, fmt::format("token id {} is outside the vocabulary", id),
                               "tokens");
                 }
                 tokenizers_.decode(errand, text, question.tokens, question.skip_special,
                                    answering<std::string>(from));
               });
  }

  void on(const Sender& from, const wire::DescribeModel& question) {
    const ErrandPointer errand = open_errand(from, question.caller);
    with_model(from, errand, question.model,
               [=, this](const wire::Version& version, const TextPointer& text) {
                 client::ModelInfo info = settings_.base;
                 info.name = version.adapter.name;
                 info.fingerprint = fingerprint_of(version);
                 if (!version.adapter.fingerprint.empty()) info.adapter = version.adapter;
                 info.max_context = max_context_;
                 info.vocab = version.vocab;
                 info.stop_token_ids = text->eos_tokens();
                 info.has_chat_template = text->has_chat_template();
                 info.generation_config = text->sampling_defaults().json();
                 network.answer(from, std::move(info));
               });
  }

  void on(const Sender& from, wire::StatusQuery query) {
    client::Status status{settings_.base.name, settings_.version, network.connected(wire::kHead)};
    std::vector<size_t> asked;  // of status.nodes, which show as down until they answer
    Questions questions;
    for (const auto& [name, member] : members_) {
      if (is_device_process(name)) continue;  // its node answers for it
      status.nodes.push_back(down_status(member));
      if (member.state == wire::NodeState::down || (member.peer == wire::kHead && !status.head_reachable))
        continue;
      asked.push_back(status.nodes.size() - 1);
      questions.emplace_back(member.peer, wire::ToAgent(query));
    }
    ask_each(std::move(questions), kStatusTime, [=, this](std::vector<wire::Answer>& answers) mutable {
      for (size_t i = 0; i < answers.size(); ++i) {
        client::NodeStatus& node = status.nodes[asked[i]];
        if (auto* own = std::get_if<client::NodeStatus>(&answers[i])) node = std::move(*own);
        status.healthy |= node.state == wire::NodeState::ready &&
                          std::ranges::any_of(node.workers, &client::WorkerStatus::progressing);
      }
      std::stable_partition(status.nodes.begin(), status.nodes.end(), std::mem_fn(&client::NodeStatus::head));
      network.answer(from, std::move(status));
    });
  }

  void on(const Sender& from, wire::ToStore question) {
    if (const auto* query = std::get_if<client::AdapterQuery>(&question))
      question = wire::ListAdapters{*query};
    auto* list = std::get_if<wire::ListAdapters>(&question);
    if (list && !network.connected(wire::kHead)) return network.answer(from, names_.list(*list));
    const ErrandPointer errand = list ? open_errand(from, list->caller) : nullptr;
    if (list) list->caller = errand->caller;
    pass_to_head(from, std::move(question), errand);
  }

  void on(const Sender& from, wire::ToAccounts question) {
    if (const auto* list = std::get_if<wire::ListTenants>(&question))
      return ask_for_tenants(from, *list, now() + kTenantsTime);
    auto* usage = std::get_if<wire::AskUsage>(&question);
    if (!usage) return pass_to_head(from, std::move(question));
    Questions flushes;
    for (const auto& [name, member] : members_) {
      if (member.front && member.state != wire::NodeState::down)
        flushes.emplace_back(member.peer, wire::ToFront(wire::FlushUsage{}));
    }
    const ErrandPointer errand = open_errand(from, usage->caller);
    usage->caller = errand->caller;
    ask_each(std::move(flushes), kStatusTime,
             [=, this](const auto&) { pass_to_head(from, question, errand); });
  }

  void on(const Sender& from, wire::ToScheduler question) { pass_to_head(from, std::move(question)); }

  // From workers.

  void on(const Sender& from, wire::AskVocabulary question) {
    const uint64_t first_id = question.request / kMaxChoices * kMaxChoices;
    const auto group = std::ranges::find_if(
        groups_, [&](const auto& each) { return each.second.open > 0 && each.second.first_id == first_id; });
    if (group == groups_.end()) fail(ErrorKind::unavailable, "the request has ended");
    tokenizers_.pack_vocabulary(group->second.errand, group->second.text, answering<wire::Vocabulary>(from));
  }

  // From the lanes, the head and the node's agent.

  void on(const Sender& from, const wire::Place& question) {
    network.answer(from, roster_.place(question, {}, now()));
  }

  void on(const Sender& from, const wire::NameChanged& change) {
    names_.changed(change);
    network.answer(from, Done{});
    if (network.self() == wire::kHead) return;
    for (const wire::Version& version : change.live.versions) tokenizers_.prefetch(version);
  }

  void on(const Sender& from, wire::WhichInUse question) {
    std::set<std::string_view> used;
    for (const auto& [key, group] : groups_) used.insert(group.version.adapter.fingerprint);
    std::erase_if(question.contents.hashes,
                  [&](const std::string& content) { return !used.contains(content); });
    network.answer(from, std::move(question.contents));
  }

  void on(const Sender&, const wire::Membership& membership) {
    for (const auto& [name, member] : membership.changes) {
      const bool lives = member && member->state != wire::NodeState::down;
      const auto old = members_.extract(name);
      if (old && (!lives || old.mapped().peer != member->peer)) roster_.remove(old.mapped().peer);
      if (member) members_[name] = *member;
      if (lives) roster_.update(*member);
    }
    max_context_ = roster_.max_context().value_or(max_context_);
  }

  void on(const Sender&, wire::Joined) { names_.subscribe(); }

  void on(const Sender& from, wire::Settle) {
    closed_ = true;
    // The node may never come back, so its usage counts as one more request until the head has it.
    network.answer(from,
                   groups_.empty() ? static_cast<int>(usage_.has_news()) : static_cast<int>(groups_.size()));
  }

  void on(const Sender& from, wire::FlushUsage) {
    usage_.flush([=, this] { network.answer(from, Done{}); });
  }

  void on(const Sender& from, wire::CountRequests) { network.answer(from, static_cast<int>(groups_.size())); }

 private:
  // A client's request with its n answers. It holds its version from the moment that it has one.
  struct Group {
    client::Request request;  // until it is prepared
    ErrandPointer errand;
    wire::Version version;
    TextPointer text;
    uint64_t first_id = 0;
    int waiting = 0;  // of its requests, those without a first token
    int open = 0;     // and those in its lane
  };

  void receive(const Sender& from, wire::ToFront& message) override { unpack(*this, from, message); }

  void peer_lost(const LostPeer& lost) override {
    if (lost.peer == wire::kHead) names_.head_lost(lost);
    for (const ErrandPointer& errand : errands_.drop_all(lost.peer)) tell_head_of_drop(*errand);
    for (auto each = groups_.lower_bound({lost.peer, 0});
         each != groups_.end() && each->first.first == lost.peer;)
      cancel((each++)->first);
  }

  void end_turn() override { expect(!groups_.empty() || waiting_.total() == 0, "only open requests wait"); }

  // The next step in preparing a group, unless it has been cancelled. Any failure ends the group.
  template <class T>
  Callback<T> step_of(const GroupKey& key, void (Front::*step)(const GroupKey&, Group&, T&)) {
    return [=, this](Result<T> result) {
      const auto group = groups_.find(key);
      if (group == groups_.end()) return;
      try {
        (this->*step)(key, group->second, result.value());
      } catch (...) {
        network.send(key.first, wire::ToClient{{{key.second, {.failure = current_failure()}}}});
        cancel(key);
      }
    };
  }

  void resolved(const GroupKey& key, Group& group, wire::Versions& live) {
    double lot = 0;
    if (live.versions.size() > 1) {
      const std::string& user = group.request.user;
      lot = lot_of(live.versions[0].adapter.name,
                   user.empty() ? std::to_string(network.platform().random()) : user);
    }
    group.version = draw(live, lot);
    tokenizers_.find_text(*group.errand, group.version, step_of<TextPointer>(key, &Front::found_text));
  }

  void found_text(const GroupKey& key, Group& group, TextPointer& text) {
    group.text = text;
    tokenizers_.encode(group.errand, text, group.request, max_context_,
                       step_of<Encoded>(key, &Front::tokenized));
  }

  void tokenized(const GroupKey& key, Group& group, Encoded& encoded) {
    const auto prepared = std::make_shared<Prepared>(
        prepare(std::move(group.request), std::move(encoded), group.version, group.text, max_context_));
    prepared->account = usage_.account(prepared->request.tenant,
                                       prepared->request.blend ? "(blend)" : group.version.adapter.name);
    group.first_id = last_first_id_ += kMaxChoices;
    group.open = prepared->request.n;
    lanes_[lane_of(group.first_id)]->start(key, group.first_id, prepared);
  }

  size_t lane_of(uint64_t request) const { return request / kMaxChoices % lanes_.size(); }

  void cancel(const GroupKey& key) {
    const auto found = groups_.find(key);
    if (found == groups_.end()) return;
    const Group& group = found->second;
    if (group.open > 0) return lanes_[lane_of(group.first_id)]->cancel(group.first_id);
    group.errand->dropped = true;
    tell_head_of_drop(*group.errand);
    waiting_.release(group.errand->caller.tenant, group.waiting);
    groups_.erase(found);
  }

  void count_down(const GroupKey& key, int stopped_waiting, int ended) {
    Group& group = groups_.at(key);
    group.waiting -= stopped_waiting;
    waiting_.release(group.errand->caller.tenant, stopped_waiting);
    if ((group.open -= ended) == 0) groups_.erase(key);
  }

  void with_model(const Sender& asker, const ErrandPointer& errand, const client::Model& model,
                  const std::function<void(const wire::Version&, const TextPointer&)>& next) {
    const auto find_text = [=, this](const wire::Versions& live) {
      const wire::Version& version = busiest(live);
      tokenizers_.find_text(*errand, version,
                            on_behalf_of<TextPointer>(asker, std::bind_front(next, version)));
    };
    names_.resolve(errand, model, std::nullopt, on_behalf_of<wire::Versions>(asker, find_text));
  }

  // Clients number their calls as they like, so the head gets a number of the front's.
  ErrandPointer open_errand(const Sender& asker, const client::Caller& caller) {
    ErrandPointer errand = errands_.open(asker.peer, caller);
    errand->caller.call = network.unique_id();
    return errand;
  }

  // The errand, if any, lasts until the answer.
  void pass_to_head(const Sender& asker, wire::Body question, const ErrandPointer& errand = nullptr) {
    if (errand) errand->reached_head = true;
    network.ask(wire::kHead, std::move(question), kSlowAnswer, mailbox,
                [this, asker, errand](wire::Answer& answer) { network.answer(asker, std::move(answer)); });
  }

  void tell_head_of_drop(const Errand& errand) {
    if (!errand.reached_head || !network.connected(wire::kHead)) return;
    network.send(wire::kHead, wire::ToStore(wire::Abandon{errand.caller.call}));
    network.send(wire::kHead, wire::ToAccounts(wire::Abandon{errand.caller.call}));
  }

  // A link that has broken is no sign yet that the head is away.
  void ask_for_tenants(const Sender& asker, wire::ListTenants question, Instant deadline) {
    const auto left = std::chrono::ceil<Milliseconds>(deadline - now());
    names_.watch();
    if (left <= 0ms || names_.head_is_away())
      return network.answer(asker, Failure{FailureKind::unavailable, "the head is away"});
    ask<client::TenantList>(wire::kHead, wire::ToAccounts(question), left,
                            [=, this](Result<client::TenantList> list) {
                              if (list.ok()) return network.answer(asker, std::move(list.value()));
                              after(20ms, [=, this] { ask_for_tenants(asker, question, deadline); });
                            });
  }

  const FrontSettings settings_;
  Names names_;
  Tokenizers tokenizers_;
  UsageMeter usage_{*this, settings_.usage_folder};
  Errands errands_;
  std::map<std::string, wire::Member> members_;  // by name
  Roster roster_;
  int max_context_;

  WaitingLimit waiting_;
  std::map<GroupKey, Group> groups_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  uint64_t last_first_id_ = 0;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Recipient<wire::ToFront>> start_front(Network& network, Transfers& transfers,
                                                      FrontSettings settings) {
  return std::make_unique<Front>(network, transfers, std::move(settings));
}

}  // namespace troupe
