#include "actors/head/safekeeping.h"

namespace troupe {
namespace {

// How long a new leader waits for another head to join it.
constexpr Milliseconds kSecondHeadTime = 5s;
constexpr int kLeastRounds = 3;
constexpr Milliseconds kCopyTime = 10min;

}  // namespace

Safekeeping::Safekeeping(const Actor& owner, Store& store, Fronts& fronts, bool has_other_heads)
    : owner_(owner), store_(store), fronts_(fronts), has_other_heads_(has_other_heads) {
  if (has_other_heads) spare_displaced();
  if (!store.has_bucket()) return;
  uploaders_.emplace(owner, 4);
  owner.after(1s, [this] { move_old_content(); });
}

// Keeps content that no name uses, since requests that began under the last leader may still need it.
void Safekeeping::spare_displaced() {
  for (const std::string& content : store_.unused()) {
    Result<ContentLease> lease = attempt([&] { return store_.lease(content); });
    if (lease.ok()) spared_.push_back(lease.value());
  }
  owner_.after(kHoldTime, [this] {
    for (const ContentLease& lease : std::exchange(spared_, {})) fronts_.retire(lease);
  });
}

void Safekeeping::secure(const ErrandPointer& errand, const ContentLease& content,
                         const Callback<Instant>& done) {
  const auto upload = [=, this] {
    store_.move_to_bucket(content);
    return Instant::max();
  };
  if (uploaders_) return uploaders_->run<Instant>({errand}, upload, done);
  if (!has_other_heads_) return done(Instant::max());
  ask_heads(content->content, 1, owner_.now() + kSecondHeadTime, done);
}

// Every head is a front. The other fronts refuse, and so does the leader's own node.
void Safekeeping::ask_heads(const std::string& content, int rounds, Instant patience,
                            const Callback<Instant>& done) {
  struct Round {
    size_t open = 1;  // one more than the questions, so that a round with none ends too
    bool held = false;
    std::string cause = "none can be reached";
  };
  const auto round = std::make_shared<Round>();
  const auto answered = [=, this](const Result<Done>& answer) {
    if (round->held) return;
    round->held = answer.ok();
    if (round->held) return done(owner_.now() + kHoldTime / 2);
    if (answer.failure().field == kHeadsAtFault) round->cause = answer.failure().message;
    if (--round->open > 0) return;
    if (rounds < kLeastRounds || owner_.now() < patience)
      return owner_.after(kHeadRetryDelay, [=, this] { ask_heads(content, rounds + 1, patience, done); });
    done(Failure{FailureKind::unavailable, "an adapter must be on a second head's disk, and " + round->cause,
                 kHeadsAtFault});
  };
  for (const std::string& peer : fronts_.peers()) {
    ++round->open;
    owner_.ask<Done>(peer, wire::ToDeputy(wire::Hold{content}), kCopyTime, answered);
  }
  answered(Failure{});
}

// Uploads the content that was stored before a bucket was named.
void Safekeeping::move_old_content() {
  uploaders_->run<std::vector<std::string>>(
      {}, [this] { return store_.named_outside_bucket(); },
      [this](Result<std::vector<std::string>> found) {
        if (!found.ok()) return owner_.after(10s, [this] { move_old_content(); });
        if (found.value().empty()) return;
        spdlog::info("moving {} contents to store_bucket", found.value().size());
        move_next(std::make_shared<std::vector<std::string>>(std::move(found.value())), false);
      });
}

void Safekeeping::move_next(const std::shared_ptr<std::vector<std::string>>& contents, bool any_failed) {
  if (contents->empty()) {
    if (any_failed) return owner_.after(10s, [this] { move_old_content(); });
    return spdlog::info("all content is in store_bucket");
  }
  const auto move = [this, content = contents->back()] {
    store_.move_to_bucket(store_.lease(content));
    return Done{};
  };
  contents->pop_back();
  uploaders_->run<Done>({}, move, [=, this](const Result<Done>& moved) {
    if (!moved.ok() && !any_failed)
      spdlog::warn("content stays on the disk for now: {}", moved.failure().message);
    move_next(contents, any_failed || !moved.ok());
  });
}

}  // namespace troupe
