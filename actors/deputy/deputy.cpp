#include "actors/deputy/deputy.h"

#include <atomic>

#include "actors/deputy/copies.h"
#include "actors/head/safekeeping.h"
#include "runtime/etcd/election.h"
#include "runtime/etcd/fence.h"
#include "runtime/etcd/log.h"

namespace troupe {
namespace {

constexpr Milliseconds kLookPeriod = 300ms;
constexpr Milliseconds kTidyPeriod = 30s;
// A head that lacks content leaves an election to the others for this long.
constexpr Milliseconds kHeadStart = 2s;
// If it leads all the same, it gives way after this long to one that has all.
constexpr Milliseconds kLongestLack = 5s;
constexpr int64_t kLeastLogBytes = 4 << 20;

class EtcdDeputy final : public Deputy {
 public:
  EtcdDeputy(Network& network, DeputySettings settings) : Deputy(network), settings_(std::move(settings)) {
    store_.catalogue().set_journal(fence_);
    every(kLookPeriod, [this] { watch_head(); });
  }

  // The node's actors have stopped. Resigning spares the others the wait for the lease's end.
  ~EtcdDeputy() override {
    fence_->close("the head is stopping");
    for (Threads* threads : {voter_.get(), opener_.get(), reader_.get()}) threads->stop();
    head_.reset();
    if (term_.epoch == 0 || !etcd_answers_) return;
    attempt([this] {
      election_.resign(term_);
      return Done{};
    });
  }

  void begin() override {
    post([this] { look(); });
  }
  bool leads() const override { return role_ == Role::leading; }

  void on(const Sender& from, const wire::Hold& order) {
    // A head that runs here deletes content by its own names, which may be out of date.
    if (role_ != Role::following) fail(ErrorKind::unavailable, "this head does not follow");
    copies_.hold(order.content, [=, this](const Result<Done>& held) {
      if (held.ok()) return network.answer(from, Done{});
      const std::string name = spoken(network.self());
      network.answer(from, Failure{FailureKind::unavailable,
                                   fmt::format("{} could not take it: {}", name, held.failure().message),
                                   kHeadsAtFault});
    });
  }

  void on(const Sender& from, const wire::OfferContent& question) {
    copies_.lend(question.content, answering<Ticket>(from));
  }

  void on(const Sender& from, wire::AskStanding) {
    const bool complete =
        role_ == Role::following && etcd_answers_ && !must_scan_ && !copies_.lacking_since();
    network.answer(from, wire::Standing{std::max(seen_.last_epoch, network.epoch()), complete});
  }

 private:
  enum class Role { following, changing, leading };

  struct Progress {
    etcd::Tip tip;
    std::vector<std::string> lacking;
  };

  void receive(const Sender& from, wire::ToDeputy& message) override { unpack(*this, from, message); }

  // One step at a time changes the role or the copy. The lease is renewed meanwhile.
  template <class T>
  void step(Threads& threads, std::function<T()> work, Callback<T> done) {
    busy_ = true;
    offload<T>(threads, std::move(work), [this, done = std::move(done)](Result<T> result) {
      busy_ = false;
      ++steps_;
      done(std::move(result));
    });
  }

  // Each obstacle is logged once.
  void complain(const std::string& obstacle) {
    if (std::exchange(last_obstacle_, obstacle) != obstacle) spdlog::warn("{}", obstacle);
  }

  void look() {
    offload<etcd::State>(
        *voter_, [this] { return election_.look(); },
        [this, steps = steps_](Result<etcd::State> state) {
          after(kLookPeriod, [this] { look(); });
          if (state.ok()) take(std::move(state.value()));
          copies_.set_sources(find_other_heads());
          if (!state.ok()) return lose_etcd(state.failure());
          // What was read before a step ended may be older than what that step did.
          if (busy_ || steps != steps_) return;
          if (role_ == Role::leading) return lead();
          follow();
        });
  }

  // A leader goes on serving. It learns of a successor from the other heads.
  void lose_etcd(const Failure& cause) {
    if (cause.kind == FailureKind::conflict) return settings_.on_refusal(cause);
    etcd_answers_ = false;
    const std::string obstacle = "etcd is away: " + cause.message;
    complain(obstacle);
    fence_->close(obstacle);
    if (role_ == Role::leading) ask_other_heads();
  }

  void take(etcd::State state) {
    if (!std::exchange(etcd_answers_, true) && !std::exchange(last_obstacle_, {}).empty())
      spdlog::info("etcd answers");
    seen_ = std::move(state);
    if (seen_.term.epoch != 0) last_led_ = now();
  }

  // The heads that lived when etcd last answered. The agent forgets the address of any that it sees go down.
  std::vector<std::string> find_other_heads() {
    std::vector<std::string> peers;
    for (const etcd::HeadCard& head : seen_.heads) {
      if (head.key() == card_.key()) continue;
      network.set_addresses(head.peer, {{head.host, head.port}});
      // The leader comes last, since it has other work.
      peers.insert(head.peer == seen_.term.peer ? peers.end() : peers.begin(), head.peer);
    }
    return peers;
  }

  // Following.

  void follow() {
    if (seen_.term.peer == network.self()) return resign();
    if (seen_.tip.origin.empty()) {
      if (!settings_.first)
        return complain("etcd holds no catalogue yet; the first node brings its store there");
      if (seen_.term.epoch == 0) campaign();
      return;
    }
    const bool tidies = now() > tidy_at_;
    if (own_tip_ == seen_.tip && !must_scan_ && !tidies) return consider_leading();
    if (tidies) tidy_at_ = now() + kTidyPeriod;
    const auto work = [this, scans = must_scan_, tidy = tidies ? copies_.prepare_to_tidy() : Task()] {
      Progress progress = catch_up(scans);
      if (tidy) tidy();
      return progress;
    };
    step<Progress>(*reader_, work, [this](Result<Progress> progress) {
      must_scan_ = !progress.ok();
      if (!progress.ok()) {
        if (progress.failure().kind == FailureKind::conflict) return settings_.on_refusal(progress.failure());
        return complain("can't follow etcd's catalogue: " + progress.failure().message);
      }
      own_tip_ = progress.value().tip;
      copies_.want(progress.value().lacking);
      consider_leading();
    });
  }

  Progress catch_up(bool scans) const {
    Progress progress = store_.catalogue().write_directly([&](Database& copy) {
      std::vector<std::string> arrived =
          etcd::catch_up(*settings_.etcd, copy, store_.catalogue().layout().incoming());
      return Progress{etcd::read_tip(copy), std::move(arrived)};
    });
    if (scans) progress.lacking = store_.named_outside_bucket();
    std::erase_if(progress.lacking, [&](const std::string& content) { return !store_.lacks(content); });
    return progress;
  }

  void consider_leading() {
    if (seen_.term.epoch != 0 || own_tip_ != seen_.tip || now() < rests_until_) return;
    if (!copies_.lacking_since() || now() - last_led_ > kHeadStart) campaign();
  }

  // A campaign that seems to fail may have been won. The next look shows that.
  void campaign() {
    step<etcd::Term>(
        *voter_, [this, seen = seen_] { return election_.campaign(seen, network.epoch()); },
        [this, seen = seen_](Result<etcd::Term> term) {
          if (!term.ok()) return complain("can't stand for election: " + term.failure().message);
          if (term.value().epoch == 0) return;
          term_ = term.value();
          if (role_ == Role::leading) return fence_->open(term_);
          take_office(seen);
        });
  }

  void resign() {
    const auto work = [this, term = seen_.term] {
      election_.resign(term);
      return Done{};
    };
    step<Done>(*voter_, work, [](const auto&) {});
  }

  // Leading.

  void take_office(const etcd::State& seen) {
    role_ = Role::changing;
    own_tip_ = {};
    const auto work = [this, seen, term = term_, name = new_name()] {
      etcd::Tip tip = seen.tip;
      if (tip.origin.empty()) {
        tip = {name, 0, 0, name};
        store_.catalogue().write_directly([&](Database& copy) { etcd::write_tip(copy, tip); });
        etcd::write_snapshot(*settings_.etcd, term, store_.catalogue().layout(), {}, name);
        spdlog::info("brought the store's {} names to etcd", store_.totals().names);
      }
      fence_->begin(tip);
      fence_->open(term);
      HeadParts parts = settings_.head;
      parts.borrow = [this](const std::string& content) { post([=, this] { copies_.borrow(content); }); };
      parts.elected = {term.epoch, settings_.head_address};
      head_ = std::make_unique<ElectedHead>(settings_.start_platform(),
                                            client::Address{settings_.node_address.host, settings_.head_port},
                                            parts);
      return Done{};
    };
    step<Done>(*opener_, work, [this](const Result<Done>& opened) {
      if (!opened.ok()) {
        rests_until_ = now() + kHeadStart;
        return step_down(opened.failure().message);
      }
      role_ = Role::leading;
      first_epoch_ = term_.epoch;
      spdlog::info("leads, in epoch {}", term_.epoch);
      network.send(network.self(), wire::ToAgent(wire::Elected{term_.epoch, settings_.head_address}));
    });
  }

  void lead() {
    const bool vacant = seen_.term.epoch == 0;
    if (vacant ? seen_.last_epoch != term_.epoch : seen_.term.peer != network.self())
      return step_down("another head has been elected");
    if (fence_->has_missed(seen_.tip)) return step_down("etcd may hold a change that this head lacks");
    if (vacant) {
      // Its lease has ended and nobody has led since, so the nodes can stay where they are.
      fence_->close("the head's lease in etcd has ended");
      return campaign();
    }
    term_ = seen_.term;
    fence_->open(term_);
    copies_.end_old_holds();
    if (has_lacked_long()) ask_other_heads();
    shorten_log();
  }

  void watch_head() {
    if (role_ != Role::leading || busy_) return;
    if (head_->has_stood_still()) return step_down("its process stood still");
    if (head_->latest_epoch() == first_epoch_) return;
    network.raise_epoch(head_->latest_epoch());
    step_down("a node has heard of a later leader");
  }

  bool has_lacked_long() const { return now() - copies_.lacking_since().value_or(now()) > kLongestLack; }

  void ask_other_heads() {
    for (const std::string& peer : find_other_heads()) {
      ask<wire::Standing>(peer, wire::ToDeputy(wire::AskStanding{}), 1s,
                          [this](Result<wire::Standing> other) {
                            if (!other.ok() || busy_ || role_ != Role::leading) return;
                            if (other.value().epoch > term_.epoch)
                              return step_down("another head has been elected");
                            if (other.value().complete && etcd_answers_ && has_lacked_long())
                              step_down("another head has content that this one lacks");
                          });
    }
  }

  void shorten_log() {
    const etcd::Snapshot& last = seen_.snapshot;
    const int64_t limit = settings_.log_bytes ? settings_.log_bytes : std::max(last.bytes, kLeastLogBytes);
    if (seen_.tip.bytes - last.tip.bytes < limit || now() < snapshot_at_) return;
    snapshot_at_ = Instant::max();
    const auto work = [this, last, term = term_, name = new_name()] {
      etcd::write_snapshot(*settings_.etcd, term, store_.catalogue().layout(), last, name);
      return Done{};
    };
    offload<Done>(*reader_, work, [this](const Result<Done>& written) {
      snapshot_at_ = now() + (written.ok() ? 5s : 60s);
      if (!written.ok()) spdlog::warn("etcd's log can't be shortened yet: {}", written.failure().message);
    });
  }

  // It follows again only when the head's last thread has ended, so no write of one term passes in another.
  void step_down(const std::string& cause) {
    spdlog::warn("steps down: {}", cause);
    role_ = Role::changing;
    fence_->close("this head no longer leads");
    const auto work = [this] {
      head_.reset();
      return Done{};
    };
    step<Done>(*opener_, work, [this](const auto&) { role_ = Role::following; });
  }

  std::string new_name() const { return fmt::format("{:016x}", network.platform().random()); }

  const DeputySettings settings_;
  Store& store_ = settings_.head.library->store();
  const std::shared_ptr<etcd::Fence> fence_ = std::make_shared<etcd::Fence>(settings_.etcd);
  const etcd::HeadCard card_{network.self(), settings_.node_address.host, settings_.node_address.port};
  etcd::Election election_{settings_.etcd, card_};  // only voter_ touches it
  std::unique_ptr<ElectedHead> head_;               // opener_ makes and destroys it, within a step

  std::atomic<Role> role_ = Role::following;
  int first_epoch_ = 0;  // of the head that it runs
  bool busy_ = false;    // a step runs
  uint64_t steps_ = 0;   // that have ended
  bool etcd_answers_ = false;
  etcd::State seen_;
  etcd::Term term_;        // its own last one
  etcd::Tip own_tip_;      // while it follows
  bool must_scan_ = true;  // for content that it lacks
  Instant last_led_ = now();
  Instant rests_until_;  // it failed to take office, and gives the others a turn
  Instant tidy_at_ = now() + kTidyPeriod;
  Instant snapshot_at_;
  std::string last_obstacle_;

  Copies copies_{*this, settings_.head.transfers, store_};
  const std::unique_ptr<Threads> voter_ = start_threads(1);
  const std::unique_ptr<Threads> reader_ = start_threads(1);
  const std::unique_ptr<Threads> opener_ = start_threads(1);
};

}  // namespace

std::unique_ptr<Deputy> start_deputy(Network& network, DeputySettings settings) {
  Catalogue& catalogue = settings.head.library->store().catalogue();
  try {
    const bool is_empty = etcd::read_state(*settings.etcd).tip.origin.empty();
    catalogue.write_directly([&](Database& copy) {
      if (!is_empty) etcd::catch_up(*settings.etcd, copy, catalogue.layout().incoming());
      // The first node's store is about to become the catalogue.
      if (is_empty && !settings.first) etcd::require_blank(copy);
    });
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::conflict)
      fail(ErrorKind::conflict, "{}: {}", catalogue.layout().catalogue().parent_path().string(),
           error.what());
  }
  return std::make_unique<EtcdDeputy>(network, std::move(settings));
}

}  // namespace troupe
