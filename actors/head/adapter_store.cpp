#include "actors/head/adapter_store.h"

#include <set>

#include "actors/head/uploads.h"
#include "actors/system/actor.h"
#include "actors/system/single_flight.h"
#include "runtime/adapter/blend.h"
#include "runtime/policy/lru.h"

namespace troupe {
namespace {

constexpr int kMaxPage = 10'000;
constexpr size_t kRecentNames = 4096;
constexpr size_t kRememberedContents = 100'000;
constexpr size_t kKeptBlends = 256;
constexpr Seconds kBlendLife{300};
// After a restart, the time for fronts that are alive to subscribe again.
constexpr Milliseconds kSubscriptionTime = 1s;

client::Adapter to_adapter(const StoredVersion& stored) {
  return {stored.name,   static_cast<int>(stored.version), stored.content, stored.source, stored.bytes,
          stored.created};
}

// Names → versions → content, for the whole cluster. Changes go to the disk in order on one thread; a change
// is acknowledged once every front has heard of it, and what it displaced is kept until no front uses it.
class AdapterStore final : public Actor<AdapterStore, wire::ToStore> {
 public:
  AdapterStore(Network& network, Transfers& transfers, std::unique_ptr<Library> library,
               std::string base_name)
      : Actor(network),
        transfers_(transfers),
        library_(std::move(library)),
        base_name_(std::move(base_name)) {
    if (store().totals().names > 0) fronts_known_at_ = Clock::now() + kSubscriptionTime;
  }

  void start() {
    every(1s, [this] {
      uploads_.drop_idle(Clock::now());
      while (!blends_.entries().empty() && Clock::now() - blends_.entries().back().value.used > kBlendLife) {
        retire(blends_.entries().back().value.staged.lease);
        blends_.erase(blends_.entries().back().key);
      }
    });
  }

  void peer_lost(const LostPeer& lost) override { fronts_.erase(lost.peer); }

  void on(const Sender& from, wire::Subscribe) {
    fronts_.insert(from.peer);
    wire::Versions recent;
    for (const auto& entry : recent_.entries()) recent.versions.push_back(entry.value);
    network_.answer(from, std::move(recent));
  }

  void on(const Sender& from, const wire::Resolve& question) {
    if (!question.blend) return resolve(question.model, answering<wire::Version>(from));
    blend(*question.blend, on_behalf_of<StagedContent>(from, [=, this](const StagedContent& staged) {
      const client::Adapter adapter{"blend", 0, staged.lease->content, staged.source, staged.lease->bytes};
      network_.answer(from, wire::Version{adapter, staged.facts.vocab, staged.facts.text});
    }));
  }

  void on(const Sender& from, const wire::OfferContent& question) {
    const auto offer = [this, question] {
      const auto bytes = std::make_shared<std::string>(library_->read(question.content, question.text_only));
      return transfers_.offer({std::as_bytes(std::span(*bytes)), bytes});
    };
    offload<Ticket>(readers_, offer, answering<Ticket>(from));
  }

  void on(const Sender& from, const wire::Measure& question) {
    if (const ContentFacts* facts = facts_.use(question.content))
      return network_.answer(from, wire::LoadSize{facts->load_bytes});
    examine(question.content, on_behalf_of<Done>(from, [=, this](Done&) { on(from, question); }));
  }

  void on(const Sender& from, const client::AdapterQuery& query) {
    if (query.limit < 1 || query.limit > kMaxPage) {
      throw Error(ErrorKind::invalid, fmt::format("limit must be from 1 to {}", kMaxPage), "limit");
    }
    client::AdapterPage page;
    for (const auto& stored : store().list(query.after, query.limit + 1))
      page.adapters.push_back(to_adapter(stored));
    if (std::ssize(page.adapters) > query.limit) {
      page.adapters.pop_back();
      page.next = page.adapters.back().name;
    }
    network_.answer(from, std::move(page));
  }

  void on(const Sender& from, const wire::GetHistory& question) {
    client::AdapterHistory history;
    for (const StoredVersion& stored : store().versions(question.name)) {
      history.versions.insert(history.versions.begin(), to_adapter(stored));
      if (stored.current) history.current = static_cast<int>(stored.version);
    }
    network_.answer(from, std::move(history));
  }

  void on(const Sender& from, const wire::UploadChunk& chunk) {
    uploads_.add(chunk, Clock::now());
    network_.answer(from, Done{});
  }

  void on(const Sender& from, const wire::AddAdapter& order) {
    const client::NewAdapter& adapter = order.adapter;
    const auto files =
        std::make_shared<Uploads::Files>(order.upload ? uploads_.take(order.upload) : Uploads::Files());
    check_adapter_name(adapter.name);
    if (!adapter.source.empty() + !files->empty() + adapter.blend.has_value() != 1) {
      refuse("an adapter needs exactly one of a source, files and a blend");
    }
    if (adapter.name == base_name_) fail(ErrorKind::conflict, "'{}' is the base model's name", adapter.name);
    if (!adapter.replace && store().find(adapter.name)) {
      fail(ErrorKind::conflict, "there is already an adapter named '{}'; ask to replace it", adapter.name);
    }

    const auto name_it = on_behalf_of<StagedContent>(from, [=, this](const StagedContent& staged) {
      add(adapter.name, staged, adapter.replace, answering<client::Adapter>(from));
    });
    if (adapter.blend) return blend(*adapter.blend, name_it);
    const auto stage = [=, this] {
      if (!files->empty()) return library_->stage_files(*files);
      return library_->stage_source(adapter.source,
                                    adapter.confined ? PathAccess::adapter_dirs : PathAccess::anywhere);
    };
    offload<StagedContent>(importers_, stage, name_it);
  }

  void on(const Sender& from, const wire::RollBack& order) {
    change(
        order.name, [=, this] { return to_adapter(store().roll_back(order.name, order.version)); },
        answering<client::Adapter>(from));
  }

  void on(const Sender& from, const wire::RemoveAdapter& order) {
    const auto remove = [=, this] {
      store().remove(order.name);
      return client::Adapter{};
    };
    change(order.name, remove, on_behalf_of<client::Adapter>(from, [=, this](const client::Adapter&) {
             network_.answer(from, Done{});
           }));
  }

 private:
  struct KeptBlend {
    StagedContent staged;
    Instant used;
  };

  Store& store() { return library_->store(); }

  // Looking up.

  // Absent if the name is not registered, or its content has not been examined.
  std::optional<wire::Version> version_of(const std::optional<StoredVersion>& stored) {
    const ContentFacts* facts = stored ? facts_.use(stored->content) : nullptr;
    if (!facts) return std::nullopt;
    return wire::Version{to_adapter(*stored), facts->vocab, facts->text};
  }

  // The answer is read from the catalogue just before it is given, so no later word on the name precedes it.
  void resolve(const client::Model& model, const Callback<wire::Version>& done) {
    Result<std::optional<StoredVersion>> found = attempt([&] { return store().find(model.name); });
    if (!found.ok()) return done(found.failure());
    const std::optional<StoredVersion>& stored = found.value();
    if (const auto version = version_of(stored)) {
      // Other fronts will need it if the head goes away.
      if (!recent_.use(model.name)) announce(model.name, [] {});
      return done(*version);
    }
    const auto again = [=, this](const Result<Done>& outcome) {
      if (outcome.ok()) return resolve(model, done);
      // Its content goes when a name is removed.
      if (stored && outcome.failure().kind == FailureKind::not_found &&
          !store().is_current(stored->content)) {
        return resolve(model, done);
      }
      done(Failure{outcome.failure().kind, outcome.failure().message, "model"});
    };
    stored ? examine(stored->content, again) : import_on_first_use(model, again);
  }

  void examine(const std::string& content, Callback<Done> done) {
    if (!examining_.wait(content, std::move(done))) return;
    offload<ContentFacts>(
        readers_, [=, this] { return library_->examine(content); },
        [=, this](Result<ContentFacts> facts) {
          if (!facts.ok()) return examining_.finish(content, facts.failure());
          facts_.put(content, facts.value());
          examining_.finish(content, Done{});
        });
  }

  void import_on_first_use(const client::Model& model, Callback<Done> done) {
    const std::string key = model.name + '\0' + model.source;
    if (!importing_.wait(key, std::move(done))) return;
    const auto added = [=, this](const Result<client::Adapter>& adapter) {
      // A conflict means that somebody has registered the name meanwhile.
      const bool exists = adapter.ok() || adapter.failure().kind == FailureKind::conflict;
      importing_.finish(key, exists ? Result<Done>(Done{}) : adapter.failure());
    };
    offload<StagedContent>(
        importers_, [=, this] { return library_->stage_first_use(model); },
        [=, this](Result<StagedContent> staged) {
          staged.ok() ? add(model.name, staged.value(), false, added) : added(staged.failure());
        });
  }

  // Finds the parts one after another, then blends them unless that has been done.
  void blend(const client::Blend& recipe, const Callback<StagedContent>& done,
             std::vector<ContentLease> parts = {}) {
    if (recipe.parts.empty() || recipe.parts.size() > kMaxBlendParts) {
      return done(
          Failure{FailureKind::invalid, fmt::format("a blend has 1 to {} parts", kMaxBlendParts), "blend"});
    }
    if (parts.size() < recipe.parts.size()) {
      return resolve(recipe.parts[parts.size()].model, [=, this](Result<wire::Version> part) mutable {
        auto lease = attempt([&] { return store().lease(part.value().adapter.fingerprint); });
        if (!lease.ok()) return done(lease.failure());
        parts.push_back(lease.value());
        blend(recipe, done, parts);
      });
    }

    std::string key = fmt::format("{} {} {}", recipe.method, recipe.density, recipe.majority_sign);
    for (size_t i = 0; i < parts.size(); ++i)
      key += fmt::format(" {} {}", parts[i]->content, recipe.parts[i].weight);
    if (KeptBlend* kept = blends_.use(key)) {
      kept->used = Clock::now();
      return done(kept->staged);
    }
    if (!blending_.wait(key, done)) return;
    offload<StagedContent>(
        importers_, [=, this] { return library_->stage_blend(recipe, parts); },
        [=, this](Result<StagedContent> staged) {
          if (staged.ok()) keep_blend(key, staged.value());
          blending_.finish(key, staged);
        });
  }

  void keep_blend(const std::string& key, const StagedContent& staged) {
    facts_.put(staged.lease->content, staged.facts);
    for (const auto& oldest : blends_.put(key, {staged, Clock::now()})) retire(oldest.value.staged.lease);
  }

  // Changing.

  void add(const std::string& name, const StagedContent& staged, bool replace,
           Callback<client::Adapter> done) {
    facts_.put(staged.lease->content, staged.facts);
    const auto edit = [=, this] {
      client::Adapter adapter = to_adapter(store().add(name, staged.lease, staged.source, replace));
      adapter.warnings = staged.warnings;
      return adapter;
    };
    change(name, edit, std::move(done));
  }

  void change(const std::string& name, const std::function<client::Adapter()>& edit,
              Callback<client::Adapter> done) {
    using Outcome = std::pair<client::Adapter, ContentLease>;
    const auto write = [=, this] {
      const auto before = store().find(name);
      ContentLease displaced = before ? store().lease(before->content) : nullptr;
      client::Adapter after = edit();
      if (displaced && displaced->content == after.fingerprint) displaced = nullptr;
      return Outcome(std::move(after), std::move(displaced));
    };
    offload<Outcome>(writer_, write, [=, this, done = std::move(done)](Result<Outcome> written) {
      if (!written.ok()) return done(written.failure());
      const Outcome outcome = written.value();
      const Task acknowledge = [=, this] {
        if (outcome.second) retire(outcome.second);
        done(outcome.first);
      };
      announce(name, [=, this] {
        const auto wait = std::chrono::ceil<Milliseconds>(fronts_known_at_ - Clock::now());
        outcome.second&& wait > 0ms ? inbox_->post_after(wait, acknowledge) : acknowledge();
      });
    });
  }

  std::vector<std::pair<std::string, wire::Body>> to_each_front(const wire::ToFront& question) const {
    std::vector<std::pair<std::string, wire::Body>> questions;
    questions.reserve(fronts_.size());
    for (const std::string& front : fronts_) questions.emplace_back(front, question);
    return questions;
  }

  // A front that is lost meanwhile checks its names again when it returns.
  void announce(const std::string& name, const Task& then) {
    const auto version = version_of(store().find(name));
    recent_.erase(name);
    if (version) recent_.put(name, *version);
    ask_each<Done>(to_each_front(wire::NameChanged{name, version}), 30s, [then](auto&) { then(); });
  }

  // Collecting.

  void retire(const ContentLease& lease) {
    retired_[lease->content] = lease;
    if (!std::exchange(sweeping_, true)) inbox_->post([this] { sweep(); });
  }

  void sweep() {
    sweeping_ = !retired_.empty();
    if (!sweeping_) return;
    const auto candidates =
        std::make_shared<std::map<std::string, ContentLease>>(std::exchange(retired_, {}));
    wire::WhichInUse question;
    for (const auto& [content, lease] : *candidates) question.contents.hashes.push_back(content);
    ask_each<wire::Contents>(to_each_front(question), kQuickAnswer, [=, this](auto& answers) {
      inbox_->post_after(100ms, [this] { sweep(); });
      for (Result<wire::Contents>& used : answers) {
        for (const std::string& content : (used.ok() ? used.value() : question.contents).hashes) {
          retired_.insert(candidates->extract(content));
        }
      }
      if (!candidates->empty()) release(std::exchange(*candidates, {}));
    });
  }

  void release(std::map<std::string, ContentLease> unused) {
    for (const auto& [content, lease] : unused) {
      if (store().is_current(content)) continue;
      facts_.erase(content);
      network_.send(wire::kHead, wire::ToScheduler(wire::Forget{content}));
    }
    unused.clear();
    offload<size_t>(
        writer_, [this] { return store().collect().size(); },
        [](const Result<size_t>& collected) {
          if (!collected.ok())
            spdlog::error("can't collect unused adapters: {}", collected.failure().message);
        });
  }

  Transfers& transfers_;
  std::unique_ptr<Library> library_;
  std::string base_name_;

  std::set<std::string> fronts_;
  Instant fronts_known_at_;
  Lru<wire::Version> recent_{kRecentNames};
  Lru<ContentFacts> facts_{kRememberedContents};
  Lru<KeptBlend> blends_{kKeptBlends};
  Uploads uploads_;
  std::map<std::string, ContentLease> retired_;  // what requests that began earlier may still use
  bool sweeping_ = false;
  SingleFlight<Done> examining_;
  SingleFlight<Done> importing_;
  SingleFlight<StagedContent> blending_;

  // Apart, so that a slow download holds up neither a change nor a worker's miss.
  ThreadPool importers_{4};
  ThreadPool readers_{4};
  ThreadPool writer_{1};
};

}  // namespace

ActorRef<wire::ToStore> spawn_adapter_store(Network& network, Transfers& transfers,
                                            std::unique_ptr<Library> library, std::string base_name) {
  // It reads the catalogue itself.
  return AdapterStore::spawn<Threading::own_thread>(network, transfers, std::move(library),
                                                    std::move(base_name));
}

}  // namespace troupe
