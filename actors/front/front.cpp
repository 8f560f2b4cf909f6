#include "actors/front/front.h"

#include <algorithm>
#include <functional>

#include "actors/front/generations.h"
#include "actors/front/transcript.h"
#include "actors/head/roster.h"
#include "actors/protocol/process_names.h"
#include "actors/protocol/versions.h"

namespace troupe {
namespace {

constexpr Milliseconds kStatusTime = 3s;
constexpr Milliseconds kTenantsTime = 1s;  // the longest that a request waits for the stored keys

client::NodeStatus down_status(const wire::Member& member) {
  return {member.name,           member.address.host,        member.address.port, member.pid,
          wire::NodeState::down, member.peer == wire::kHead, member.front};
}

class Front final : public Recipient<wire::ToFront> {
 public:
  Front(Network& network, Transfers& transfers, FrontSettings settings)
      : Recipient(network),
        settings_(std::move(settings)),
        names_(*this, {{settings_.base.name}, settings_.base.vocab}, settings_.peer_timeout),
        tokenizers_(*this, transfers, settings_.text),
        max_context_(settings_.base.max_context) {
    every(1s, [this] {
      roster_.clear_loads();
      errands_.tidy();
    });
    every(Names::kWatchPeriod, [this] { names_.watch(); });
  }

  // A step skips the mailbox, and goes straight to the lanes.
  void deliver(const Sender& from, wire::ToFront message) override {
    if (auto* step = std::get_if<wire::Step>(&message)) return on(from, std::move(*step));
    Recipient::deliver(from, std::move(message));
  }

  void on(const Sender& from, wire::Step step) const { generations_.advance(from.peer, std::move(step)); }

  void notify(const LostPeer& lost) override {
    Recipient::notify(lost);
    generations_.notify(lost);
  }

  // From clients.

  void on(const Sender& from, wire::Generate order) { generations_.open(from, std::move(order)); }

  void on(const Sender& from, wire::Cancel order) { generations_.cancel({from.peer, order.generation}); }

  void on(const Sender& from, const client::Steering& order) {
    check_limits(order);
    generations_.gates.steer(order, answering<client::Steered>(from));
  }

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
    // Every front reports first, so that the answer is up to date.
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
    generations_.pack_vocabulary(question.request, answering<wire::Vocabulary>(from));
  }

  // From fronts.

  void on(const Sender& from, const wire::AskGate& question) {
    network.answer(from, generations_.gates.of(question.tenant));
  }

  void on(const Sender& from, const wire::SetGates& news) { generations_.obey(from, news); }

  // From the lanes, the head and the node's agent.

  void on(const Sender& from, const wire::Place& question) {
    network.answer(from, roster_.place(question, {}, now()));
  }

  void on(const Sender& from, const wire::NameChanged& change) {
    names_.changed(change);
    network.answer(from, Done{});
    // Fetching now lets this front serve the name when the head is away. The head's own front ends with it.
    if (network.self() == wire::kHead) return;
    for (const wire::Version& version : change.live.versions) tokenizers_.prefetch(version);
  }

  void on(const Sender& from, wire::WhichInUse question) {
    generations_.keep_used(question.contents.hashes);
    network.answer(from, std::move(question.contents));
  }

  void on(const Sender&, const wire::Membership& membership) {
    for (const auto& [name, member] : membership.changes) {
      const bool lives = member && member->state != wire::NodeState::down;
      const auto old = members_.extract(name);
      if (old && (!lives || old.mapped().peer != member->peer)) {
        roster_.remove(old.mapped().peer);
        generations_.gates.remove_front(old.mapped().peer);
      }
      if (member) members_[name] = *member;
      if (lives) roster_.update(*member);
      if (lives && member->front) generations_.gates.add_front(member->peer);
    }
    max_context_ = roster_.max_context().value_or(max_context_);
  }

  void on(const Sender&, wire::Joined) { names_.subscribe(); }

  void on(const Sender& from, wire::Settle) {
    generations_.close();
    // The node may never come back, so its usage counts as one more request until the head has it.
    network.answer(from, std::max<int>(generations_.count(), usage_.has_news()));
  }

  void on(const Sender& from, wire::FlushUsage) {
    usage_.flush([=, this] { network.answer(from, Done{}); });
  }

  void on(const Sender& from, wire::CountRequests) { network.answer(from, generations_.count()); }

 private:
  void receive(const Sender& from, wire::ToFront& message) override { unpack(*this, from, message); }

  void peer_lost(const LostPeer& lost) override {
    if (lost.peer == wire::kHead) names_.head_lost(lost);
    for (const ErrandPointer& errand : errands_.drop_all(lost.peer)) tell_head_of_drop(*errand);
    generations_.cancel_all(lost.peer);
  }

  void end_turn() override { generations_.check_invariants(); }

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

  // Keeps the errand, if there is one, open until the head answers.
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
  Generations generations_{
      *this, {names_, tokenizers_, usage_, max_context_, std::bind_front(&Front::tell_head_of_drop, this)}};
};

}  // namespace

std::unique_ptr<Recipient<wire::ToFront>> start_front(Network& network, Transfers& transfers,
                                                      FrontSettings settings) {
  return std::make_unique<Front>(network, transfers, std::move(settings));
}

}  // namespace troupe
