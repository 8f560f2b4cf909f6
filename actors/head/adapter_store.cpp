#include "actors/head/adapter_store.h"

#include "actors/head/fronts.h"
#include "actors/protocol/codec.h"
#include "actors/system/single_flight.h"
#include "runtime/policy/lru.h"
#include "runtime/store/uploads.h"

namespace troupe {
namespace {

constexpr int kMaxPage = 10'000;
constexpr size_t kRecentNames = 4096;
constexpr size_t kRememberedContents = 100'000;
constexpr size_t kKeptBlends = 256;
constexpr Seconds kBlendLife{300};

client::Adapter to_adapter(const StoredVersion& stored) {
  return {stored.name,   static_cast<int>(stored.version), stored.content, stored.source, stored.bytes,
          stored.created};
}

std::string text_files_of(const AdapterContent& content) {
  wire::Files files;
  for (const auto& [name, bytes] : content.text_files()) files.files.push_back({name, bytes});
  return wire::encode(files);
}

// Names → versions → content, for the whole cluster. Changes go to the disk in order on one thread; a change
// is acknowledged once every front has heard of it, and what it displaced is kept until no front uses it.
class AdapterStore final : public Recipient<wire::ToStore> {
 public:
  // It reads the catalogue itself, and so has a thread of its own.
  AdapterStore(Network& network, Transfers& transfers, std::unique_ptr<Library> library,
               std::string base_name)
      : Recipient(network, Threading::own_thread),
        transfers_(transfers),
        library_(std::move(library)),
        base_name_(std::move(base_name)) {
    every(Fronts::kTick, [this] { fronts_.tick(); });
    every(1s, [this] {
      if (now() > collect_at_) collect();
      uploads_.drop_idle(now());
      while (!blends_.entries().empty() && now() - blends_.entries().back().value.used > kBlendLife) {
        fronts_.retire(blends_.entries().back().value.staged.lease);
        blends_.erase(blends_.entries().back().key);
      }
    });
  }

  void on(const Sender& from, const wire::Subscribe& question) {
    fronts_.add(from.peer);
    for (const wire::Version& known : question.known.versions) {
      const auto stored = recent_.peek(known.adapter.name) ? std::nullopt : store().find(known.adapter.name);
      if (stored && stored->content == known.adapter.fingerprint)
        recent_.put(stored->name, {to_adapter(*stored), known.vocab, known.text});
    }
    wire::Versions recent;
    for (const auto& entry : recent_.entries()) recent.versions.push_back(entry.value);
    network.answer(from, std::move(recent));
  }

  void on(const Sender& from, const wire::Resolve& question) {
    fronts_.add(from.peer);
    if (!question.blend) return resolve(question.model, answering<wire::Version>(from));
    blend(*question.blend, on_behalf_of<StagedContent>(from, [=, this](const StagedContent& staged) {
      const client::Adapter adapter{"blend", 0, staged.lease->content, staged.source, staged.lease->bytes};
      network.answer(from, wire::Version{adapter, staged.facts.vocab, staged.facts.text});
    }));
  }

  void on(const Sender& from, const wire::OfferContent& question) {
    const auto offer = [this, question] {
      const auto bytes = std::make_shared<std::string>(store().read(question.content));
      if (question.text_only) *bytes = text_files_of(AdapterContent(std::move(*bytes)));
      return transfers_.offer({std::as_bytes(std::span(*bytes)), bytes});
    };
    offload<Ticket>(*readers_, offer, answering<Ticket>(from));
  }

  void on(const Sender& from, const wire::Measure& question) {
    if (const ContentFacts* facts = facts_.use(question.content))
      return network.answer(from, wire::LoadSize{facts->load_bytes});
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
    network.answer(from, std::move(page));
  }

  void on(const Sender& from, const wire::GetHistory& question) {
    client::AdapterHistory history;
    for (const StoredVersion& stored : store().versions(question.name)) {
      history.versions.insert(history.versions.begin(), to_adapter(stored));
      if (stored.current) history.current = static_cast<int>(stored.version);
    }
    network.answer(from, std::move(history));
  }

  void on(const Sender& from, const wire::UploadChunk& chunk) {
    uploads_.add(chunk.upload, chunk.sent_before, chunk.part.name, chunk.part.bytes, now());
    network.answer(from, Done{});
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
    offload<StagedContent>(*importers_, stage, name_it);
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
             network.answer(from, Done{});
           }));
  }

 private:
  struct KeptBlend {
    StagedContent staged;
    Instant used;
  };

  void receive(const Sender& from, wire::ToStore& message) override {
    // The first message shows that the head has opened, so that an earlier head's fronts can come back.
    if (std::exchange(may_have_strays_, false)) fronts_.await_strays();
    unpack(*this, from, message);
  }

  void peer_lost(const LostPeer& lost) override { fronts_.peer_lost(lost.peer); }

  Store& store() { return library_->store(); }

  bool surely_displaced(const std::string& content) {
    Result<bool> current = attempt([&] { return store().is_current(content); });
    return current.ok() && !current.value();
  }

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
      if (stored && outcome.failure().kind == FailureKind::not_found && surely_displaced(stored->content))
        return resolve(model, done);
      done(Failure{outcome.failure().kind, outcome.failure().message, "model"});
    };
    stored ? examine(stored->content, again) : import_on_first_use(model, again);
  }

  void examine(const std::string& content, Callback<Done> done) {
    if (!examining_.wait(content, std::move(done))) return;
    offload<ContentFacts>(
        *readers_, [=, this] { return library_->examine(content); },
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
        *importers_, [=, this] { return library_->stage_first_use(model.name, model.source); },
        [=, this](Result<StagedContent> staged) {
          if (!staged.ok()) return added(staged.failure());
          add(model.name, staged.value(), /*replace=*/false, added);
        });
  }

  // Finds the parts one after another, then blends them unless that has been done.
  void blend(const client::Blend& recipe, const Callback<StagedContent>& done,
             std::vector<BlendIngredient> parts = {}) {
    if (recipe.parts.empty() || recipe.parts.size() > kMaxBlendParts) {
      return done(
          Failure{FailureKind::invalid, fmt::format("a blend has 1 to {} parts", kMaxBlendParts), "blend"});
    }
    if (parts.size() < recipe.parts.size()) {
      return resolve(recipe.parts[parts.size()].model, [=, this](Result<wire::Version> part) mutable {
        auto lease = attempt([&] { return store().lease(part.value().adapter.fingerprint); });
        if (!lease.ok()) return done(lease.failure());
        parts.push_back(
            {recipe.parts[parts.size()].model.name, recipe.parts[parts.size()].weight, lease.value()});
        blend(recipe, done, parts);
      });
    }

    std::string key = fmt::format("{} {} {}", recipe.method, recipe.density, recipe.majority_sign);
    for (const BlendIngredient& part : parts)
      key += fmt::format(" {} {}", part.content->content, part.weight);
    if (KeptBlend* kept = blends_.use(key)) {
      kept->used = now();
      return done(kept->staged);
    }
    if (!blending_.wait(key, done)) return;
    offload<StagedContent>(
        *importers_,
        [=, this] {
          return library_->stage_blend(parts, recipe.method, recipe.density, recipe.majority_sign);
        },
        [=, this](Result<StagedContent> staged) {
          if (staged.ok()) keep_blend(key, staged.value());
          blending_.finish(key, staged);
        });
  }

  void keep_blend(const std::string& key, const StagedContent& staged) {
    facts_.put(staged.lease->content, staged.facts);
    for (const auto& oldest : blends_.put(key, {staged, now()})) fronts_.retire(oldest.value.staged.lease);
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
    offload<Outcome>(*writer_, write, [=, this, done = std::move(done)](Result<Outcome> written) {
      if (!written.ok()) return done(written.failure());
      announce(name, [this, done, outcome = written.value()] {
        if (outcome.second) fronts_.retire(outcome.second);
        done(outcome.first);
      });
    });
  }

  // If the catalogue can't be read, the fronts are told to ask again.
  void announce(const std::string& name, Task then) {
    auto found = attempt([&] { return version_of(store().find(name)); });
    const wire::NameChanged change{name, found.ok() ? found.value() : std::nullopt};
    recent_.erase(name);
    if (change.version) recent_.put(name, *change.version);
    fronts_.announce(change, std::move(then));
  }

  // Collecting.

  void release(Fronts::Leases unused) {
    for (const auto& [content, lease] : unused) {
      if (!surely_displaced(content)) continue;
      facts_.erase(content);
      network.send(wire::kHead, wire::ToScheduler(wire::Forget{content}));
    }
    unused.clear();
    collect();
  }

  void collect() {
    const auto retry = [this](const Result<size_t>& collected) {
      if (collected.ok()) return;
      spdlog::error("can't collect unused adapters yet: {}", collected.failure().message);
      collect_at_ = now() + 10s;
    };
    collect_at_ = Instant::max();
    offload<size_t>(
        *writer_, [this] { return store().collect().size(); }, retry);
  }

  Transfers& transfers_;
  std::unique_ptr<Library> library_;
  std::string base_name_;
  bool may_have_strays_ = store().totals().contents > 0;

  Fronts fronts_{*this, [this](Fronts::Leases unused) { release(std::move(unused)); }};
  Lru<wire::Version> recent_{kRecentNames};
  Lru<ContentFacts> facts_{kRememberedContents};
  Lru<KeptBlend> blends_{kKeptBlends};
  Uploads uploads_;
  Instant collect_at_ = Instant::max();
  SingleFlight<Done> examining_;
  SingleFlight<Done> importing_;
  SingleFlight<StagedContent> blending_;

  // Apart, so that a slow download holds up neither a change nor a worker's miss.
  const std::unique_ptr<Threads> importers_ = start_threads(4);
  const std::unique_ptr<Threads> readers_ = start_threads(4);
  const std::unique_ptr<Threads> writer_ = start_threads(1);
};

}  // namespace

std::unique_ptr<Recipient<wire::ToStore>> start_adapter_store(Network& network, Transfers& transfers,
                                                              std::unique_ptr<Library> library,
                                                              std::string base_name) {
  return std::make_unique<AdapterStore>(network, transfers, std::move(library), std::move(base_name));
}

}  // namespace troupe
