#pragma once

// The small keys by which heads agree. docs/heads.md lists them, and later releases must read them.

#include "runtime/etcd/etcd.h"

namespace troupe::etcd {

inline constexpr char kLeaderKey[] = "state/leader";
inline constexpr char kEpochKey[] = "state/epoch";
inline constexpr char kTipKey[] = "state/tip";
inline constexpr char kSnapshotKey[] = "state/snapshot";
inline constexpr char kHeadsFolder[] = "state/heads/";

// How far a catalogue has come. Catalogues with equal tips are equal.
struct Tip {
  std::string origin;    // drawn when it was brought to etcd. Empty: there is no such catalogue.
  int64_t position = 0;  // changes since then
  int64_t bytes = 0;     // and their size
  std::string hash;      // of all of them, in order

  static Tip parse(const std::string& text);
  std::string text() const;
  Tip after(const std::string& changes) const;
  bool operator==(const Tip&) const = default;
};

// The whole catalogue at one position.
struct Snapshot {
  std::string name;  // empty: there is none
  int64_t bytes = 0;
  Tip tip;

  static Snapshot parse(const std::string& text);
  std::string text() const;
};

// One head's time in the lead. No two have the same epoch.
struct Term {
  int epoch = 0;  // 0: nobody leads
  std::string peer;

  static Term parse(const std::string& text);
  std::string text() const;
};

// Where a head that is alive takes messages.
struct HeadCard {
  std::string peer;
  std::string host;
  int port = 0;

  // It stays the same when the node restarts, so the new card replaces the old.
  std::string key() const { return kHeadsFolder + peer.substr(0, peer.rfind('#')); }
  std::string text() const;
};

// As of one moment.
struct State {
  Term term;
  int last_epoch = 0;
  Tip tip;
  Snapshot snapshot;
  std::vector<HeadCard> heads;
};

State read_state(Client& etcd);

}  // namespace troupe::etcd
