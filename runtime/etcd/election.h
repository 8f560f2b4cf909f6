#pragma once

#include "runtime/etcd/state.h"

namespace troupe::etcd {

// One head's part in choosing the leader. It is for one thread, and each call blocks.
class Election {
 public:
  static constexpr std::chrono::seconds kLeaseLife{3};

  Election(std::shared_ptr<Client> etcd, HeadCard own) : etcd_(std::move(etcd)), own_(std::move(own)) {}

  // Renews this head's lease, or takes a new one. Call it several times within the lease's life.
  State look();
  // Begins a term. Returns epoch 0 instead if anybody has led or written since `seen`. `known_epoch` is the
  // latest that the nodes know, which is later than etcd's if etcd has lost its data.
  Term campaign(const State& seen, int known_epoch);
  // Does nothing if the term is over.
  void resign(const Term& term);

 private:
  const std::shared_ptr<Client> etcd_;
  const HeadCard own_;
  int64_t lease_ = 0;
};

}  // namespace troupe::etcd
