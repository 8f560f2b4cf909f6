#include "actors/head/adapter_store.h"

#include "actors/head/resolver.h"
#include "actors/protocol/codec.h"
#include "runtime/store/uploads.h"

namespace troupe {
namespace {

constexpr int kMaxPage = 10'000;

std::string text_files_of(const AdapterContent& content) {
  wire::Files files;
  for (const auto& [name, bytes] : content.text_files()) files.files.push_back({name, bytes});
  return wire::encode(files);
}

client::AdapterHistory history_of(const std::vector<StoredVersion>& versions) {
  client::AdapterHistory history;
  for (const StoredVersion& stored : versions) {
    history.versions.insert(history.versions.begin(), to_adapter(stored));
    if (stored.current) history.current = static_cast<int>(stored.version);
  }
  return history;
}

// A folder or a URL, or else NAME@3.
StagedContent stage_source(Library& library, const client::NewAdapter& adapter,
                           const client::Caller& caller) {
  SourceAccess access{adapter.confined};
  if (caller.rights) access.admits = std::bind_front(any_pattern_admits, caller.rights->sources);
  try {
    return library.stage_source(adapter.source, access);
  } catch (const Error& error) {
    const std::optional<PinnedVersion> pin = pin_for(caller, adapter.source);
    const bool names_nothing = error.kind() == ErrorKind::not_found || error.kind() == ErrorKind::forbidden;
    if (!names_nothing || !pin || library.store().kept(pin->name).empty()) throw;
    return library.stage_copy(pin->name, pin->version);
  }
}

// Names → versions → content, for the whole cluster.
class AdapterStore final : public Recipient<wire::ToStore> {
 public:
  // It reads the catalogue itself, and so has a thread of its own.
  AdapterStore(Network& network, const HeadParts& parts)
      : Recipient(network, Threading::own_thread),
        transfers_(parts.transfers),
        library_(parts.library),
        base_name_(parts.base_name),
        borrow_(parts.has_other_heads ? parts.borrow : nullptr),
        publisher_(*this, store(), parts.has_other_heads) {
    every(1s, [this] {
      uploads_.drop_idle(now());
      errands_.tidy();
    });
  }

  // From fronts and caches.

  void on(const Sender& from, const wire::Subscribe& question) {
    publisher_.fronts.add(from.peer);
    network.answer(from, publisher_.catch_up(question.known));
  }

  void on(const Sender& from, const wire::Resolve& question) {
    publisher_.fronts.add(from.peer);
    const ErrandPointer errand = errands_.open(from.peer, question.caller);
    if (!question.blend) return resolver_.resolve(errand, question.model, answering<wire::Versions>(from));
    resolver_.blend(
        errand, *question.blend, on_behalf_of<StagedContent>(from, [=, this](const StagedContent& staged) {
          const client::Adapter adapter{"blend", 0, staged.lease->content, staged.source,
                                        staged.lease->bytes};
          network.answer(from, wire::Versions{{{adapter, staged.facts.vocab, staged.facts.text}}});
        }));
  }

  void on(const Sender& from, wire::Abandon order) { errands_.drop_call(from.peer, order.call); }

  void on(const Sender& from, const wire::OfferContent& question) {
    require_here(question.content);
    const auto offer = [this, question] {
      SharedBytes bytes = store().read(question.content);
      if (question.text_only) bytes = SharedBytes(text_files_of(AdapterContent(bytes)));
      return transfers_.offer({std::as_bytes(std::span(bytes.view)), bytes.owner});
    };
    resolver_.readers.run<Ticket>({}, offer, answering<Ticket>(from));
  }

  void on(const Sender& from, const wire::Measure& question) {
    if (const ContentFacts* facts = publisher_.facts.use(question.content))
      return network.answer(from, wire::LoadSize{facts->load_bytes});
    require_here(question.content);
    resolver_.examine(std::make_shared<Errand>(), question.content,
                      on_behalf_of<Done>(from, [=, this](Done&) { on(from, question); }));
  }

  // From clients.

  void on(const Sender& from, const client::AdapterQuery& query) { on(from, wire::ListAdapters{query}); }

  void on(const Sender& from, const wire::ListAdapters& question) {
    const client::AdapterQuery& query = question.query;
    if (query.limit < 1 || query.limit > kMaxPage)
      throw Error(ErrorKind::invalid, fmt::format("limit must be from 1 to {}", kMaxPage), "limit");
    NameFilter filter;
    if (const auto& rights = question.caller.rights)
      filter = {rights->adapters, std::bind_front(any_pattern_admits, rights->adapters)};
    const auto list = [=, this] {
      client::AdapterPage page;
      size_t bytes = 0;
      for (const auto& stored : store().list(query.after, query.limit + 1, filter)) {
        if (std::ssize(page.adapters) == query.limit || bytes > wire::kMaxListBytes) {
          page.next = page.adapters.back().name;
          break;
        }
        bytes += wire::bytes_in_list(page.adapters.emplace_back(to_adapter(stored)));
      }
      return page;
    };
    lister_.run<client::AdapterPage>({errands_.open(from.peer, question.caller)}, list,
                                     answering<client::AdapterPage>(from));
  }

  void on(const Sender& from, const wire::GetHistory& question) {
    network.answer(from, history_of(store().versions(question.name)));
  }

  void on(const Sender& from, const wire::UploadChunk& chunk) {
    const auto errand = lasting_errand(chunk.caller);
    const auto append = [file = uploads_.add(chunk.upload, chunk.sent_before, chunk.part.name,
                                             chunk.part.bytes.size(), now(), errand->share()),
                         bytes = chunk.part.bytes] {
      file->append(bytes);
      return Done{};
    };
    spoolers_.run<Done>({errand}, append,
                        [this, upload = chunk.upload, answer = answering<Done>(from)](Result<Done> written) {
                          if (!written.ok()) uploads_.drop(upload);
                          answer(std::move(written));
                        });
  }

  void on(const Sender& from, const wire::AddAdapter& order) {
    const client::NewAdapter& adapter = order.adapter;
    const auto files = order.upload ? uploads_.take(order.upload) : std::make_shared<const Uploads::Files>();
    const ErrandPointer errand = errand_to_change(adapter.name, order.caller);
    check_adapter_name(adapter.name);
    if (!adapter.source.empty() + !files->empty() + adapter.blend.has_value() != 1)
      refuse("an adapter needs exactly one of a source, files and a blend");
    if (adapter.name == base_name_) fail(ErrorKind::conflict, "'{}' is the base model's name", adapter.name);
    if (!adapter.replace && !adapter.stage && !store().kept(adapter.name).empty())
      fail(ErrorKind::conflict, "there is already an adapter named '{}'; ask to replace it", adapter.name);

    const auto name_it = on_behalf_of<StagedContent>(from, [=, this](const StagedContent& staged) {
      publisher_.add(errand, adapter, staged, answering<client::Adapter>(from));
    });
    if (adapter.blend) return resolver_.blend(errand, *adapter.blend, name_it);
    const auto stage = [=, this, caller = order.caller] {
      if (files->empty()) return stage_source(*library_, adapter, caller);
      std::map<std::string, SharedBytes> whole;
      for (const auto& [name, spool] : *files) whole[name] = spool->take();
      return library_->stage_files(std::move(whole));
    };
    resolver_.importers.run<StagedContent>({errand}, stage, name_it);
  }

  void on(const Sender& from, const wire::RollBack& order) {
    const auto edit = [=, this] {
      return to_adapter(store().roll_back(order.name, order.version, author_of(order.caller)));
    };
    publisher_.change(errand_to_change(order.name, order.caller), order.name, edit,
                      answering<client::Adapter>(from));
  }

  void on(const Sender& from, const wire::Annotate& order) {
    const auto edit = [=, this] {
      return to_adapter(store().annotate(order.name, order.version, order.note, author_of(order.caller)));
    };
    publisher_.change(errand_to_change(order.name, order.caller), order.name, edit,
                      answering<client::Adapter>(from));
  }

  void on(const Sender& from, const wire::SplitTraffic& order) {
    Traffic weights;
    for (const auto& [version, weight] : order.weights) {
      if (!weights.emplace(version, weight).second) refuse("version {} has two weights", version);
    }
    const auto history = std::make_shared<client::AdapterHistory>();
    const auto edit = [=, this] {
      *history = history_of(store().set_traffic(order.name, weights, author_of(order.caller)));
      return client::Adapter{};
    };
    publisher_.change(
        errand_to_change(order.name, order.caller), order.name, edit,
        on_behalf_of<client::Adapter>(from, [=, this](auto&) { network.answer(from, *history); }));
  }

  void on(const Sender& from, const wire::RemoveAdapter& order) {
    const auto edit = [=, this] {
      store().remove(order.name, author_of(order.caller));
      return client::Adapter{};
    };
    publisher_.change(
        errand_to_change(order.name, order.caller), order.name, edit,
        on_behalf_of<client::Adapter>(from, [=, this](auto&) { network.answer(from, Done{}); }));
  }

 private:
  void receive(const Sender& from, wire::ToStore& message) override {
    // The first message shows that the head has opened, so that an earlier head's fronts can come back.
    if (std::exchange(may_have_strays_, false)) publisher_.fronts.await_strays();
    unpack(*this, from, message);
  }

  void peer_lost(const LostPeer& lost) override {
    publisher_.fronts.peer_lost(lost.peer);
    errands_.drop_all(lost.peer);
  }

  Store& store() { return library_->store(); }

  // A request that began under another leader may need content that lost its name before this head had
  // copied it. Whoever asks tries again.
  void require_here(const std::string& content) {
    if (!borrow_ || attempt([&] { return store().lease(content); }).ok()) return;
    borrow_(content);
    fail(ErrorKind::unavailable,
         "content {:.12} is not on the leader's disk, and no other head has sent it yet", content);
  }

  // It is never dropped: a change that has been ordered is made, whoever waits.
  static ErrandPointer errand_to_change(const std::string& name, const client::Caller& caller) {
    if (!may_use(caller, name)) fail(ErrorKind::forbidden, "this tenant may not change '{}'", name);
    return lasting_errand(caller);
  }

  Transfers& transfers_;
  const std::shared_ptr<Library> library_;
  const std::string base_name_;
  const std::function<void(const std::string&)> borrow_;
  bool may_have_strays_ = store().totals().contents > 0;
  Errands errands_;
  Uploads uploads_;
  Publisher publisher_;
  Resolver resolver_{*this, *library_, publisher_};
  FairThreads lister_{*this, 1};
  FairThreads spoolers_{*this, 1};
};

}  // namespace

std::unique_ptr<Recipient<wire::ToStore>> start_adapter_store(Network& network, const HeadParts& parts) {
  return std::make_unique<AdapterStore>(network, parts);
}

}  // namespace troupe
