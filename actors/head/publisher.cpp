#include "actors/head/publisher.h"

#include <spdlog/spdlog.h>

namespace troupe {
namespace {

// Whether a request that began before the change may use content that the change has put out of use.
bool is_displaced(const StoredVersion& before, const std::vector<StoredVersion>& after) {
  return std::ranges::none_of(after, [&](const StoredVersion& kept) {
    return kept.content == before.content && (kept.traffic > 0 || before.traffic == 0);
  });
}

// Has the nodes that hold a live version fetch those that take over some of its requests.
void send_successors(Network& network, const StoredVersion& before, const std::vector<StoredVersion>& after) {
  const auto kept = std::ranges::find(after, before.version, &StoredVersion::version);
  if (before.traffic <= (kept == after.end() ? 0 : kept->traffic)) return;
  for (const StoredVersion& next : after) {
    if (next.traffic > 0 && next.content != before.content)
      network.send(wire::kHead, wire::ToScheduler(wire::Succeed{before.content, next.content}));
  }
}

}  // namespace

client::Adapter to_adapter(const StoredVersion& stored) {
  return {stored.name,
          static_cast<int>(stored.version),
          stored.content,
          stored.source,
          stored.bytes,
          stored.created,
          {},
          stored.note,
          stored.traffic};
}

Author author_of(const client::Caller& caller) {
  return {caller.tenant.empty() ? caller.user : caller.tenant, caller.via};
}

Publisher::Publisher(const Actor& owner, Store& store, bool has_other_heads)
    : fronts(owner, [this](Fronts::Leases unused) { release(std::move(unused)); }),
      owner_(owner),
      store_(store),
      safekeeping_(owner, store, fronts, has_other_heads) {
  owner.every(Fronts::kTick, [this] { fronts.tick(); });
  owner.every(1s, [this] {
    if (owner_.now() > collect_at_) collect();
  });
}

void Publisher::change(const ErrandPointer& errand, const std::string& name, const Edit& edit,
                       Callback<client::Adapter> done) {
  using Outcome = std::pair<client::Adapter, std::vector<ContentLease>>;
  const auto write = [=, this] {
    std::vector<std::pair<StoredVersion, ContentLease>> before;
    for (StoredVersion& version : store_.kept(name)) {
      // A version whose file is gone must not keep its name from being removed or repaired.
      Result<ContentLease> lease = attempt([&] { return store_.lease(version.content); });
      if (lease.ok()) before.emplace_back(std::move(version), lease.value());
    }
    Outcome outcome(edit(), {});
    auto after = attempt([&] { return store_.kept(name); });
    for (const auto& [version, lease] : before) {
      if (!after.ok() || is_displaced(version, after.value())) outcome.second.push_back(lease);
      if (after.ok()) send_successors(owner_.network, version, after.value());
    }
    return outcome;
  };
  writer_.run<Outcome>({errand}, write, [=, this, done = std::move(done)](Result<Outcome> written) {
    if (!written.ok()) return done(written.failure());
    announce(name, [this, done, outcome = written.value()] {
      for (const ContentLease& displaced : outcome.second) fronts.retire(displaced);
      done(outcome.first);
    });
  });
}

void Publisher::add(const ErrandPointer& errand, const client::NewAdapter& adapter,
                    const StagedContent& staged, Callback<client::Adapter> done) {
  facts.put(staged.lease->content, staged.facts);
  const Placing placing = adapter.stage     ? Placing::stage
                          : adapter.replace ? Placing::replace
                                            : Placing::first;
  const NewVersion version{adapter.name, staged.lease, staged.source, placing, adapter.note};
  // What is imported gets its name, also if its caller has left meanwhile.
  const auto kept_on = lasting_errand(errand->caller);
  const auto finish = [this, lease = staged.lease, done = std::move(done)](Result<client::Adapter> added) {
    if (!added.ok()) fronts.retire(lease);
    done(std::move(added));
  };
  safekeeping_.secure(
      kept_on, staged.lease, [=, this, warnings = staged.warnings](Result<Instant> safe_until) {
        if (!safe_until.ok()) return finish(safe_until.failure());
        const auto edit = [=, this, deadline = safe_until.value(), author = author_of(kept_on->caller)] {
          if (owner_.now() > deadline)
            fail(ErrorKind::unavailable, "the change waited too long for its turn; try again");
          client::Adapter added = to_adapter(store_.add(version, author));
          added.warnings = warnings;
          return added;
        };
        change(kept_on, version.name, edit, finish);
      });
}

std::optional<wire::Versions> Publisher::describe(const std::vector<StoredVersion>& versions) {
  wire::Versions described;
  for (const StoredVersion& stored : versions) {
    const ContentFacts* known = facts.use(stored.content);
    if (!known) return std::nullopt;
    described.versions.push_back({to_adapter(stored), known->vocab, known->text});
  }
  return described;
}

void Publisher::note_use(const std::string& name) {
  if (!recent_.use(name)) announce(name, [] {});
}

wire::Releases Publisher::catch_up(const wire::Releases& known) {
  for (const auto& [theirs] : known.names) {
    if (theirs.empty() || recent_.peek(theirs[0].adapter.name)) continue;
    wire::Versions standing;
    const std::vector<StoredVersion> live = store_.live(theirs[0].adapter.name);
    for (const StoredVersion& stored : live) {
      for (const wire::Version& version : theirs) {
        if (version.adapter.fingerprint != stored.content) continue;
        standing.versions.push_back({to_adapter(stored), version.vocab, version.text});
        break;
      }
    }
    if (!live.empty() && standing.versions.size() == live.size())
      recent_.put(live[0].name, std::move(standing));
  }
  wire::Releases recent;
  size_t bytes = 0;
  for (const auto& entry : recent_.entries()) {
    for (const wire::Version& version : entry.value.versions) bytes += wire::bytes_in_list(version.adapter);
    if (bytes <= wire::kMaxListBytes) recent.names.push_back(entry.value);
  }
  return recent;
}

bool Publisher::surely_displaced(const std::string& content) {
  Result<bool> current = attempt([&] { return store_.is_current(content); });
  return current.ok() && !current.value();
}

// If the catalogue can't be read, the fronts are told to ask again.
void Publisher::announce(const std::string& name, Task then) {
  auto found = attempt([&] { return describe(store_.live(name)).value_or(wire::Versions()); });
  const wire::NameChanged change{name, found.ok() ? found.value() : wire::Versions()};
  recent_.erase(name);
  if (!change.live.versions.empty()) recent_.put(name, change.live);
  fronts.announce(change, std::move(then));
}

void Publisher::release(Fronts::Leases unused) {
  for (const auto& [content, lease] : unused) {
    if (!surely_displaced(content)) continue;
    facts.erase(content);
    owner_.network.send(wire::kHead, wire::ToScheduler(wire::Forget{content}));
  }
  unused.clear();
  collect();
}

void Publisher::collect() {
  const auto retry = [this](const Result<size_t>& collected) {
    if (collected.ok()) return;
    spdlog::error("can't collect unused adapters yet: {}", collected.failure().message);
    collect_at_ = owner_.now() + 10s;
  };
  collect_at_ = Instant::max();
  writer_.run<size_t>(
      {}, [this] { return store_.collect().size(); }, retry);
}

}  // namespace troupe
