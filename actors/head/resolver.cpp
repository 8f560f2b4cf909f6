#include "actors/head/resolver.h"

#include "actors/protocol/versions.h"

namespace troupe {
namespace {

constexpr Seconds kBlendLife{300};

Failure of_model(const Failure& failure) { return {failure.kind, failure.message, "model"}; }

// Whether this failure means that no adapter is literally called NAME@3. Where the name was only guessed to
// be a hub id, a hub that refuses or is away counts as having none.
bool names_nothing(const client::Model& model, FailureKind kind) {
  const bool guessed = !model.source.empty() && model.name.find("://") == std::string::npos;
  return kind == FailureKind::not_found || (guessed && kind != FailureKind::internal);
}

// The key by which callers share one piece of work. It has the tenant, since the work waits in the first
// caller's line, and no other tenant should wait there.
std::string flight_of(const Errand& errand, const std::string& work) {
  return errand.caller.tenant + '\0' + work;
}

}  // namespace

Resolver::Resolver(const Actor& owner, Library& library, Publisher& publisher)
    : importers(owner, 5), readers(owner, 5), owner_(owner), library_(library), publisher_(publisher) {
  owner.every(1s, [this] { forget_old_blends(); });
}

void Resolver::resolve(const ErrandPointer& errand, const client::Model& model,
                       const Callback<wire::Versions>& done) {
  const std::optional<PinnedVersion> pin = pin_for(errand->caller, model.name);
  if (!may_use(errand->caller, model.name)) {
    if (pin) return resolve_pin(errand, *pin, done);
    return done(
        Failure{FailureKind::forbidden, fmt::format("this tenant may not use '{}'", model.name), "model"});
  }
  if (!pin) return resolve_name(errand, model, done);
  resolve_name(errand, model, [=, this](Result<wire::Versions> whole) {
    if (whole.ok() || errand->dropped || !names_nothing(model, whole.failure().kind))
      return done(std::move(whole));
    Result<bool> is_pin = attempt([&] {
      return library_.store().kept(model.name).empty() && !library_.store().kept(pin->name).empty();
    });
    if (!is_pin.ok()) return done(is_pin.failure());
    is_pin.value() ? resolve_pin(errand, *pin, done) : done(std::move(whole));
  });
}

void Resolver::resolve_name(const ErrandPointer& errand, const client::Model& model,
                            const Callback<wire::Versions>& done) {
  auto live = attempt([&] {
    if (errand->dropped) fail(ErrorKind::unavailable, "{}", kNobodyWaits);
    std::vector<StoredVersion> versions = library_.store().live(model.name);
    const auto kept = versions.empty() ? library_.store().kept(model.name) : versions;
    if (!kept.empty() && std::ranges::count(kept, 0.0, &StoredVersion::traffic) == std::ssize(kept))
      fail(ErrorKind::not_found, "'{0}' has only staged versions; ask for '{0}@{1}', or make it live",
           model.name, kept[0].version);
    return versions;
  });
  if (!live.ok()) return done(of_model(live.failure()));

  const Task again = [=, this] { resolve_name(errand, model, done); };
  if (live.value().empty()) {
    return import_on_first_use(errand, model, [=](const Result<Done>& imported) {
      imported.ok() ? again() : done(of_model(imported.failure()));
    });
  }
  describe(errand, live.value(), again, [=, this](Result<wire::Versions> versions) {
    if (versions.ok()) publisher_.note_use(model.name);
    done(std::move(versions));
  });
}

void Resolver::resolve_pin(const ErrandPointer& errand, const PinnedVersion& pin,
                           const Callback<wire::Versions>& done) {
  auto stored = attempt([&] {
    if (errand->dropped) fail(ErrorKind::unavailable, "{}", kNobodyWaits);
    return library_.store().version(pin.name, pin.version);
  });
  if (!stored.ok()) return done(of_model(stored.failure()));
  describe(
      errand, {stored.value()}, [=, this] { resolve_pin(errand, pin, done); }, done);
}

// If one of them must be examined first, the catalogue is read `again` after that.
void Resolver::describe(const ErrandPointer& errand, const std::vector<StoredVersion>& versions,
                        const Task& again, const Callback<wire::Versions>& done) {
  if (auto described = publisher_.describe(versions)) return done(std::move(*described));
  const StoredVersion& unknown = *std::ranges::find_if(
      versions, [&](const StoredVersion& each) { return !publisher_.facts.peek(each.content); });
  examine(errand, unknown.content, [=, this](const Result<Done>& examined) {
    if (examined.ok()) return again();
    // The examination also fails if the name was removed meanwhile. Then the name is looked up again.
    auto kept = attempt([&] { return library_.store().kept(unknown.name); });
    const bool removed =
        kept.ok() && std::ranges::count(kept.value(), unknown.content, &StoredVersion::content) == 0;
    removed ? again() : done(of_model(examined.failure()));
  });
}

void Resolver::examine(const ErrandPointer& errand, const std::string& content, Callback<Done> done) {
  const std::string flight = flight_of(*errand, content);
  if (!examining_.wait(flight, std::move(done))) return;
  readers.run<ContentFacts>(
      {errand}, [=, this] { return library_.examine(content); },
      [=, this](Result<ContentFacts> facts) {
        if (facts.ok()) publisher_.facts.put(content, facts.value());
        // If it was dropped, those who still wait begin again.
        examining_.finish(flight, facts.ok() || errand->dropped ? Result<Done>(Done{}) : facts.failure());
      });
}

void Resolver::import_on_first_use(const ErrandPointer& errand, const client::Model& model,
                                   Callback<Done> done) {
  const std::string flight = flight_of(*errand, model.name + '\0' + model.source);
  if (!importing_.wait(flight, std::move(done))) return;
  const auto added = [=, this](const Result<client::Adapter>& adapter) {
    // A conflict means that somebody has registered the name meanwhile.
    const bool look_again =
        adapter.ok() || errand->dropped || adapter.failure().kind == FailureKind::conflict;
    importing_.finish(flight, look_again ? Result<Done>(Done{}) : adapter.failure());
  };
  const auto stage = [=, this] { return library_.stage_first_use(model.name, model.source); };
  importers.run<StagedContent>({errand}, stage, [=, this](Result<StagedContent> staged) {
    if (!staged.ok()) return added(staged.failure());
    const auto first_use = lasting_errand(errand->caller);
    first_use->caller.via += ", on first use";
    publisher_.add(first_use, {.name = model.name}, staged.value(), added);
  });
}

void Resolver::blend(const ErrandPointer& errand, const client::Blend& recipe,
                     const Callback<StagedContent>& done, std::vector<BlendIngredient> parts) {
  if (recipe.parts.empty() || recipe.parts.size() > kMaxBlendParts)
    return done(
        Failure{FailureKind::invalid, fmt::format("a blend has 1 to {} parts", kMaxBlendParts), "blend"});
  if (parts.size() < recipe.parts.size()) {
    const client::BlendPart& part = recipe.parts[parts.size()];
    return resolve(errand, part.model, [=, this](Result<wire::Versions> found) mutable {
      auto lease =
          attempt([&] { return library_.store().lease(busiest(found.value()).adapter.fingerprint); });
      if (!lease.ok()) return done(lease.failure());
      parts.push_back({part.model.name, part.weight, lease.value()});
      blend(errand, recipe, done, parts);
    });
  }

  std::string key = fmt::format("{} {} {}", recipe.method, recipe.density, recipe.majority_sign);
  for (const BlendIngredient& part : parts) key += fmt::format(" {} {}", part.content->content, part.weight);
  // A blend is kept for one tenant, since its recipe shows the names that this tenant has for the parts.
  key = flight_of(*errand, key);
  if (KeptBlend* kept = blends_.use(key)) {
    kept->used = owner_.now();
    return done(kept->staged);
  }
  const auto waiter = [=, this](Result<StagedContent> staged) {
    const bool dropped_by_another = staged.ok() && !staged.value().lease;
    dropped_by_another ? blend(errand, recipe, done) : done(std::move(staged));
  };
  if (!blending_.wait(key, waiter)) return;
  const auto stage = [=, this] {
    return library_.stage_blend(parts, recipe.method, recipe.density, recipe.majority_sign);
  };
  importers.run<StagedContent>({errand}, stage, [=, this](Result<StagedContent> staged) {
    if (!staged.ok()) return blending_.finish(key, errand->dropped ? StagedContent() : staged);
    publisher_.facts.put(staged.value().lease->content, staged.value().facts);
    for (const auto& oldest : blends_.put(key, {staged.value(), owner_.now()}))
      publisher_.fronts.retire(oldest.value.staged.lease);
    blending_.finish(key, staged);
  });
}

void Resolver::forget_old_blends() {
  while (!blends_.entries().empty() && owner_.now() - blends_.entries().back().value.used > kBlendLife) {
    publisher_.fronts.retire(blends_.entries().back().value.staged.lease);
    blends_.erase(blends_.entries().back().key);
  }
}

}  // namespace troupe
