#include "actors/deputy/copies.h"

#include "actors/head/safekeeping.h"
#include "runtime/adapter/content.h"

namespace troupe {
namespace {

constexpr int kFetchesAtOnce = 2;
constexpr int kCopyThreads = 6;  // so that filling an empty disk keeps no change waiting
constexpr Milliseconds kOfferTime = 5min;

}  // namespace

Copies::Copies(const Actor& owner, Transfers& transfers, Store& store)
    : owner_(owner), transfers_(transfers), store_(store), threads_(owner.start_threads(kCopyThreads)) {
  owner.every(1s, [this] {
    if (waiting_.empty()) waiting_.swap(unfound_);
    fetch_more();
  });
}

void Copies::set_sources(std::vector<std::string> peers) { sources_ = std::move(peers); }

void Copies::want(const std::vector<std::string>& contents) {
  for (const std::string& content : contents) {
    if (lacking_.insert(content).second) waiting_.push_back(content);
  }
  if (!lacking_.empty() && !lacking_since_) lacking_since_ = owner_.now();
  fetch_more();
}

void Copies::fetch_more() {
  while (fetching_ < kFetchesAtOnce && !waiting_.empty() && !sources_.empty()) {
    const std::string content = std::move(waiting_.front());
    waiting_.pop_front();
    ++fetching_;
    const Callback<ContentLease> done = [=, this](const Result<ContentLease>& fetched) {
      --fetching_;
      if (fetched.ok()) {
        lacking_.erase(content);
      } else {
        unfound_.push_back(content);
        if (!std::exchange(has_warned_, true))
          spdlog::warn("can't copy content {:.12} from another head yet: {}", content,
                       fetched.failure().message);
      }
      if (lacking_.empty()) {
        if (std::exchange(has_warned_, false) || owner_.now() - lacking_since_.value_or(Instant()) > 5s)
          spdlog::info("this head has all content");
        lacking_since_.reset();
      }
      fetch_more();
    };
    // It may have been held meanwhile, or have lost its name.
    owner_.offload<bool>(
        *threads_, [=, this] { return store_.lacks(content); },
        [=, this](Result<bool> lacks) {
          if (!lacks.ok()) return done(lacks.failure());
          if (!lacks.value()) return done(ContentLease());
          fetch_from_any(content, {sources_.begin(), sources_.end()}, done);
        });
  }
}

void Copies::fetch_from_any(const std::string& content, std::deque<std::string> sources,
                            const Callback<ContentLease>& done) {
  if (sources.empty()) return done(Failure{FailureKind::unavailable, "there is no other head"});
  const std::string peer = std::move(sources.front());
  sources.pop_front();
  fetch(peer, wire::ToDeputy(wire::OfferContent{content}), content,
        [=, this](const Result<ContentLease>& lease) {
          if (lease.ok() || sources.empty()) return done(lease);
          fetch_from_any(content, sources, done);
        });
}

void Copies::fetch(const std::string& peer, wire::Body question, const std::string& content,
                   const Callback<ContentLease>& done) {
  owner_.ask<Ticket>(peer, std::move(question), kOfferTime, [=, this](Result<Ticket> offered) {
    if (!offered.ok()) return done(offered.failure());
    const auto receive = [=, this, ticket = offered.value()] {
      if (ticket.bytes > kMaxContentBytes) fail(ErrorKind::internal, "its ticket is too large");
      std::string bytes(ticket.bytes, '\0');
      transfers_.fetch(ticket, std::as_writable_bytes(std::span(bytes)), peer);
      ContentLease lease = store_.put(bytes);
      if (lease->content != content) fail(ErrorKind::unavailable, "the copy does not match its hash");
      return lease;
    };
    owner_.offload<ContentLease>(*threads_, receive, done);
  });
}

void Copies::hold(const std::string& content, const Callback<Done>& done) {
  const Callback<ContentLease> keep = [=, this](Result<ContentLease> lease) {
    if (!lease.ok()) return done(lease.failure());
    held_.emplace_back(owner_.now() + kHoldTime, lease.value());
    done(Done{});
  };
  const auto from_own_disk = [=, this] { return store_.put(store_.read(content).view); };
  owner_.offload<ContentLease>(*threads_, from_own_disk, [=, this](Result<ContentLease> lease) {
    if (lease.ok()) return keep(std::move(lease));
    fetch(wire::kHead, wire::ToStore(wire::OfferContent{content}), content, keep);
  });
}

void Copies::borrow(const std::string& content) {
  if (!borrowing_.insert(content).second) return;
  fetch_from_any(content, {sources_.begin(), sources_.end()}, [=, this](Result<ContentLease> lease) {
    borrowing_.erase(content);
    if (lease.ok()) held_.emplace_back(owner_.now() + kHoldTime, lease.value());
  });
}

void Copies::lend(const std::string& content, Callback<Ticket> done) {
  const auto offer_bytes = [=, this] {
    const SharedBytes bytes = store_.read(content);
    return transfers_.offer({std::as_bytes(std::span(bytes.view)), bytes.owner});
  };
  owner_.offload<Ticket>(*threads_, offer_bytes, std::move(done));
}

void Copies::end_old_holds() {
  while (!held_.empty() && held_.front().first < owner_.now()) held_.pop_front();
}

Task Copies::prepare_to_tidy() {
  end_old_holds();
  return [this, now = owner_.now()] {
    std::map<std::string, Instant> since;
    store_.collect_copies([&](const std::string& content) {
      const auto known = unused_since_.find(content);
      return now - (since[content] = known == unused_since_.end() ? now : known->second) > kHoldTime;
    });
    unused_since_ = std::move(since);
    if (store_.has_bucket()) store_.drop_files_in_bucket();
  };
}

}  // namespace troupe
