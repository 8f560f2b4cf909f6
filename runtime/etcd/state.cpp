#include "runtime/etcd/state.h"

#include <sstream>

#include "runtime/common/error.h"
#include "runtime/common/sha256.h"

namespace troupe::etcd {
namespace {

// An empty text leaves the fields as they are.
template <class... Fields>
void read_words(const std::string& text, Fields&... fields) {
  std::istringstream words(text);
  if (!text.empty() && !(words >> ... >> fields))
    fail(ErrorKind::conflict, "etcd holds something else than a Troupe cluster under etcd_prefix");
}

}  // namespace

Tip Tip::parse(const std::string& text) {
  Tip tip;
  read_words(text, tip.origin, tip.position, tip.bytes, tip.hash);
  return tip;
}

std::string Tip::text() const {
  return origin.empty() ? "" : fmt::format("{} {} {} {}", origin, position, bytes, hash);
}

Tip Tip::after(const std::string& changes) const {
  constexpr int64_t kBytesBesideChanges = 200;
  return {origin, position + 1, bytes + std::ssize(changes) + kBytesBesideChanges,
          sha256_hex(hash + changes).substr(0, 32)};
}

Snapshot Snapshot::parse(const std::string& text) {
  Snapshot snapshot;
  Tip& tip = snapshot.tip;
  read_words(text, snapshot.name, snapshot.bytes, tip.origin, tip.position, tip.bytes, tip.hash);
  return snapshot;
}

std::string Snapshot::text() const {
  return name.empty() ? "" : fmt::format("{} {} {}", name, bytes, tip.text());
}

Term Term::parse(const std::string& text) {
  Term term;
  read_words(text, term.epoch, term.peer);
  return term;
}

std::string Term::text() const { return epoch == 0 ? "" : fmt::format("{} {}", epoch, peer); }

std::string HeadCard::text() const { return fmt::format("{} {} {}", peer, host, port); }

State read_state(Client& etcd) {
  State state;
  for (const Entry& entry : etcd.read(Span::within("state"), 0)) {
    if (entry.key == kLeaderKey) state.term = Term::parse(entry.value);
    if (entry.key == kEpochKey) read_words(entry.value, state.last_epoch);
    if (entry.key == kTipKey) state.tip = Tip::parse(entry.value);
    if (entry.key == kSnapshotKey) state.snapshot = Snapshot::parse(entry.value);
    if (!entry.key.starts_with(kHeadsFolder)) continue;
    HeadCard& head = state.heads.emplace_back();
    read_words(entry.value, head.peer, head.host, head.port);
  }
  return state;
}

}  // namespace troupe::etcd
