#include "actors/front/front.h"

#include <set>

#include "actors/front/names.h"
#include "actors/front/request.h"
#include "actors/front/tokenizers.h"
#include "actors/protocol/process_names.h"
#include "actors/protocol/roster.h"
#include "runtime/policy/waiting_limit.h"

namespace troupe {
namespace {

constexpr Milliseconds kStatusTime = 3s;

std::string generation_config_of(const ModelText& text) {
  const SamplingDefaults& defaults = text.sampling_defaults();
  std::string fields;
  const auto add = [&](const char* name, const auto& value) {
    if (value) fields += fmt::format("{}\"{}\": {}", fields.empty() ? "" : ", ", name, *value);
  };
  add("temperature", defaults.temperature);
  add("top_k", defaults.top_k);
  add("top_p", defaults.top_p);
  add("min_p", defaults.min_p);
  add("repetition_penalty", defaults.repetition_penalty);
  add("max_new_tokens", defaults.max_new_tokens);
  return "{" + fields + "}";
}

class Front final : public Actor<Front, wire::FrontMessage> {
 public:
  Front(Network& network, Transfers& transfers, FrontSettings settings)
      : Actor(network),
        transfers_(transfers),
        settings_(std::move(settings)),
        max_context_(settings_.base.max_context) {}

  ~Front() override {
    for (const auto& [id, request] : requests_) request.actor->quit();
  }

  void start() {
    names_.emplace(network_, inbox_, wire::Version{{settings_.base.name}, settings_.base.vocab});
    tokenizers_.emplace(network_, transfers_, settings_.text, inbox_);
    every(1s, [this] { roster_.clear_loads(); });
  }

  void on(const Sender& from, wire::ToFront message) { unpack(from, message); }

  void peer_lost(const LostPeer& lost) override {
    if (lost.peer == wire::kHead) names_->head_lost();
    for (auto each = groups_.lower_bound({lost.peer, 0});
         each != groups_.end() && each->first.first == lost.peer;) {
      cancel((each++)->first);
    }
    for (const auto& [id, request] : requests_) request.actor->notify(lost);
  }

  // From clients.

  void on(const Sender& from, wire::Generate order) {
    check_limits(order.request);
    if (closed_) fail(ErrorKind::unavailable, "this node is stopping");
    const GroupKey key(from.peer, order.generation);
    if (groups_.contains(key)) refuse("generation {} is already running", order.generation);
    waiting_.admit(order.request.tenant, order.request.n);
    network_.answer(from, Done{});

    Group& group = groups_[key];
    group.request = std::move(order.request);
    group.tenant = group.request.tenant;
    group.waiting = group.request.n;
    names_->resolve(group.request.model, group.request.blend, step_of<wire::Version>(key, &Front::resolved));
  }

  void on(const Sender& from, wire::Cancel order) { cancel({from.peer, order.generation}); }

  void on(const Sender& from, const wire::Tokenize& question) {
    check_limits(question.prompt);
    with_model(from, question.model, [=, this](const wire::Version&, const wire::TextPointer& text) {
      tokenizers_->encode(text, question.prompt, question.with_pieces, /*max_context=*/0,
                          on_behalf_of<client::Tokenized>(from, [=, this](client::Tokenized& result) {
                            result.max_context = max_context_;
                            network_.answer(from, std::move(result));
                          }));
    });
  }

  void on(const Sender& from, const wire::Detokenize& question) {
    with_model(from, question.model, [=, this](const wire::Version& version, const wire::TextPointer& text) {
      for (const client::TokenId id : question.tokens) {
        if (id >= 0 && id < std::max(version.vocab, text->vocabulary_size())) continue;
        throw Error(ErrorKind::invalid, fmt::format("token id {} is outside the vocabulary", id), "tokens");
      }
      tokenizers_->decode(text, question.tokens, question.skip_special, answering<std::string>(from));
    });
  }

  void on(const Sender& from, const wire::DescribeModel& question) {
    with_model(from, question.model, [=, this](const wire::Version& version, const wire::TextPointer& text) {
      client::ModelInfo info = settings_.base;
      info.name = version.adapter.name;
      info.fingerprint = fingerprint_of(version);
      if (!version.adapter.fingerprint.empty()) info.adapter = version.adapter;
      info.max_context = max_context_;
      info.vocab = version.vocab;
      info.stop_token_ids = text->eos_tokens();
      info.has_chat_template = text->has_chat_template();
      info.generation_config = generation_config_of(*text);
      network_.answer(from, std::move(info));
    });
  }

  void on(const Sender& from, wire::StatusQuery query) {
    std::vector<wire::Member> asked;
    std::vector<std::pair<std::string, wire::Body>> questions;
    client::Status status{settings_.base.name, settings_.version, network_.connected(wire::kHead)};
    for (const wire::Member& member : members_) {
      if (is_device_process(member.name)) continue;  // its node answers for it
      if (member.state == wire::NodeState::down || (member.peer == wire::kHead && !status.head_reachable)) {
        status.nodes.push_back(down_status(member));
        continue;
      }
      asked.push_back(member);
      questions.emplace_back(member.peer, wire::ToAgent(query));
    }
    ask_each<client::NodeStatus>(std::move(questions), kStatusTime, [=, this](auto& nodes) mutable {
      for (size_t i = 0; i < nodes.size(); ++i) {
        const auto& node =
            status.nodes.emplace_back(nodes[i].ok() ? std::move(nodes[i].value()) : down_status(asked[i]));
        status.healthy |= node.state == wire::NodeState::ready &&
                          std::ranges::any_of(node.workers, &client::WorkerStatus::progressing);
      }
      std::ranges::sort(status.nodes, [](const auto& a, const auto& b) {
        return a.head != b.head ? a.head : a.name < b.name;
      });
      network_.answer(from, std::move(status));
    });
  }

  void on(const Sender& from, wire::ToStore question) {
    const auto* query = std::get_if<client::AdapterQuery>(&question);
    if (query && !network_.connected(wire::kHead)) return network_.answer(from, names_->list(*query));
    pass_to_head(from, std::move(question));
  }

  void on(const Sender& from, wire::ToScheduler question) { pass_to_head(from, std::move(question)); }

  // From workers and requests.

  void on(const Sender& from, wire::Step step) {
    for (wire::Progress& progress : step.progress) {
      const auto request = requests_.find(progress.request);
      if (request != requests_.end()) request->second.actor->deliver(from, std::move(progress));
    }
  }

  void on(const Sender& from, const wire::Place& question) {
    network_.answer(from, roster_.place(question, {}, Clock::now()));
  }

  void on(const Sender&, wire::RequestRuns news) { stop_waiting(requests_.at(news.request)); }

  void on(const Sender&, wire::RequestEnded news) {
    auto entry = requests_.extract(news.request);
    OpenRequest& request = entry.mapped();
    stop_waiting(request);
    request.actor->quit();
    Group& group = groups_.at(request.group);
    group.requests.erase(news.request);
    if (group.requests.empty()) close(request.group);
  }

  // From the head and the node's agent.

  void on(const Sender& from, const wire::NameChanged& change) {
    names_->changed(change);
    network_.answer(from, Done{});
    if (change.version && network_.self() != wire::kHead) tokenizers_->prefetch(*change.version);
  }

  void on(const Sender& from, wire::WhichInUse question) {
    std::set<std::string_view> used;
    for (const auto& [key, group] : groups_) used.insert(group.version.adapter.fingerprint);
    std::erase_if(question.contents.hashes,
                  [&](const std::string& content) { return !used.contains(content); });
    network_.answer(from, std::move(question.contents));
  }

  void on(const Sender&, wire::Membership membership) {
    std::erase_if(members_, [&](const wire::Member& old) {
      return std::ranges::any_of(membership.members, [&](const wire::Member& member) {
        return member.peer == old.peer && member.state != wire::NodeState::down;
      });
    });
    for (const wire::Member& gone : members_) roster_.remove(gone.peer);
    members_ = std::move(membership.members);

    // Any worker must be able to take over any request.
    std::optional<int> lowest;
    for (const wire::Member& member : members_) {
      if (member.state == wire::NodeState::down) continue;
      roster_.update(member);
      for (const auto& worker : member.workers)
        lowest = std::min(lowest.value_or(worker.max_context), worker.max_context);
    }
    max_context_ = lowest.value_or(max_context_);
  }

  void on(const Sender&, wire::Joined) { names_->subscribe(); }

  void on(const Sender& from, wire::Settle) {
    closed_ = true;
    on(from, wire::CountRequests{});
  }

  void on(const Sender& from, wire::CountRequests) {
    network_.answer(from, static_cast<int>(groups_.size()));
  }

 private:
  using GroupKey = std::pair<std::string, uint64_t>;  // the client and its generation

  // A client's request with its n answers. It holds its version from the moment that it has one.
  struct Group {
    client::Request request;  // until it is prepared
    std::string tenant;
    wire::Version version;
    wire::TextPointer text;
    int waiting = 0;
    std::set<uint64_t> requests;
  };

  struct OpenRequest {
    ActorRef<wire::RequestMessage> actor;
    GroupKey group;
    bool waiting = true;
  };

  static client::NodeStatus down_status(const wire::Member& member) {
    return {member.name,           member.address.host,        member.address.port, member.pid,
            wire::NodeState::down, member.peer == wire::kHead, member.front};
  }

  // The next step in preparing a group, unless it has been cancelled. Any failure ends the group.
  template <class T>
  Callback<T> step_of(const GroupKey& key, void (Front::*step)(const GroupKey&, Group&, T&)) {
    return [=, this](Result<T> result) {
      const auto group = groups_.find(key);
      if (group == groups_.end()) return;
      try {
        (this->*step)(key, group->second, result.value());
      } catch (...) {
        network_.send(key.first, wire::ToClient{key.second, {.failure = current_failure()}});
        cancel(key);
      }
    };
  }

  void resolved(const GroupKey& key, Group& group, wire::Version& version) {
    group.version = version;
    tokenizers_->find_text(version, step_of<wire::TextPointer>(key, &Front::found_text));
  }

  void found_text(const GroupKey& key, Group& group, wire::TextPointer& text) {
    group.text = text;
    tokenizers_->encode(text, std::move(group.request.prompt), /*with_pieces=*/false, max_context_,
                        step_of<client::Tokenized>(key, &Front::tokenized));
  }

  void tokenized(const GroupKey& key, Group& group, client::Tokenized& prompt) {
    const auto prepared = std::make_shared<const Prepared>(prepare(
        std::move(group.request), std::move(prompt.token_ids), group.version, group.text, max_context_));
    for (int choice = 0; choice < prepared->request.n; ++choice) {
      const uint64_t id = ++last_request_;
      requests_[id] = {spawn_request(network_, {id, key.first, key.second, choice, prepared, inbox_}), key};
      group.requests.insert(id);
    }
  }

  void cancel(const GroupKey& key) {
    const auto group = groups_.find(key);
    if (group == groups_.end()) return;
    if (group->second.requests.empty()) return close(key);
    for (const uint64_t id : group->second.requests) requests_.at(id).actor->deliver({}, wire::Cancel{});
  }

  void stop_waiting(OpenRequest& request) {
    if (!std::exchange(request.waiting, false)) return;
    Group& group = groups_.at(request.group);
    --group.waiting;
    waiting_.release(group.tenant, 1);
  }

  void close(const GroupKey& key) {
    const auto group = groups_.extract(key);
    waiting_.release(group.mapped().tenant, group.mapped().waiting);
  }

  void with_model(const Sender& asker, const client::Model& model,
                  const std::function<void(const wire::Version&, const wire::TextPointer&)>& next) {
    names_->resolve(model, std::nullopt,
                    on_behalf_of<wire::Version>(asker, [=, this](const wire::Version& version) {
                      tokenizers_->find_text(
                          version, on_behalf_of<wire::TextPointer>(
                                       asker, [=](const wire::TextPointer& text) { next(version, text); }));
                    }));
  }

  void pass_to_head(const Sender& asker, wire::Body question) {
    network_.ask(wire::kHead, std::move(question), kSlowAnswer, inbox_,
                 [=, this](wire::Answer& answer) { network_.answer(asker, std::move(answer)); });
  }

  Transfers& transfers_;
  FrontSettings settings_;
  std::optional<Names> names_;
  std::optional<Tokenizers> tokenizers_;
  std::vector<wire::Member> members_;
  Roster roster_;
  int max_context_;

  WaitingLimit waiting_;
  std::map<GroupKey, Group> groups_;
  std::unordered_map<uint64_t, OpenRequest> requests_;
  uint64_t last_request_ = 0;
  bool closed_ = false;
};

}  // namespace

ActorRef<wire::FrontMessage> spawn_front(Network& network, Transfers& transfers, FrontSettings settings) {
  return Front::spawn(network, transfers, std::move(settings));
}

}  // namespace troupe
