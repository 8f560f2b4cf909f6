#include "actors/front/names.h"

namespace troupe {
namespace {

// Long enough for a head to restart.
constexpr int kStoreTries = 20;
constexpr Milliseconds kStoreRetryDelay = 250ms;

}  // namespace

Names::Names(Network& network, ActorRef<wire::FrontMessage> owner, wire::Version base)
    : network_(network), owner_(std::move(owner)), base_(std::move(base)) {}

void Names::resolve(const client::Model& model, const std::optional<client::Blend>& blend,
                    const Callback<wire::Version>& done) {
  if (!blend) {
    if (model.name.empty() || model.name == base_.adapter.name) return done(base_);
    const Known* known = known_.use(model.name);
    if (known && (!subscribed_ || known->subscription == subscription_)) return done(known->version);
  }
  ask_store({model, blend}, done, kStoreTries);
}

void Names::ask_store(const wire::Resolve& question, const Callback<wire::Version>& done, int tries_left) {
  const auto answered = [=, this](Result<wire::Version> version) {
    const std::string& name = question.model.name;
    if (version.ok() || network_.connected(wire::kHead)) {
      if (!question.blend) changed({name, version.ok() ? std::optional(version.value()) : std::nullopt});
      return done(std::move(version));
    }
    if (const Known* known = question.blend ? nullptr : known_.peek(name)) return done(known->version);
    if (tries_left > 1)
      return owner_->post_after(kStoreRetryDelay, [=, this] { ask_store(question, done, tries_left - 1); });
    done(Failure{FailureKind::unavailable, "the head is away, and only adapters in recent use can be served",
                 "model"});
  };
  if (!network_.connected(wire::kHead)) return answered(Failure{});
  network_.ask(wire::kHead, wire::ToStore(question), kSlowAnswer, owner_, expecting<wire::Version>(answered));
}

client::AdapterPage Names::list(const client::AdapterQuery& query) const {
  client::AdapterPage page;
  for (const auto& entry : known_.entries()) {
    if (entry.key > query.after) page.adapters.push_back(entry.value.version.adapter);
  }
  std::ranges::sort(page.adapters, {}, &client::Adapter::name);
  if (query.limit > 0 && std::ssize(page.adapters) > query.limit) {
    page.adapters.resize(query.limit);
    page.next = page.adapters.back().name;
  }
  return page;
}

void Names::subscribe() {
  network_.ask(wire::kHead, wire::ToStore(wire::Subscribe{}), kSlowAnswer, owner_,
               expecting<wire::Versions>([this](Result<wire::Versions> recent) {
                 if (!recent.ok()) return;
                 subscribed_ = true;
                 ++subscription_;
                 for (const wire::Version& version : recent.value().versions)
                   changed({version.adapter.name, version});
               }));
}

void Names::changed(const wire::NameChanged& change) {
  known_.erase(change.name);
  if (change.version) known_.put(change.name, {*change.version, subscription_});
}

}  // namespace troupe
