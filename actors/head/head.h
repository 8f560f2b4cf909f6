#pragma once

#include <atomic>

#include "actors/system/actor.h"
#include "runtime/policy/scaling.h"
#include "runtime/store/library.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

struct HeadParts {
  Transfers& transfers;
  std::shared_ptr<Library> library;
  wire::Identity identity;  // which every node must share
  std::string base_name;    // which no adapter may take
  std::optional<Autoscaling> autoscaling;
  bool has_other_heads = false;
  std::optional<wire::Elected> elected;
  std::function<void(const std::string& content)> borrow;  // begins to get it from the other heads
};

// The actors that a cluster has once, on the network named wire::kHead.
class HeadActors {
 public:
  HeadActors(Network& network, const HeadParts& parts);

  // Takes the body if it is for one of them. With no `head`, that throws.
  static void offer_to(const HeadActors* head, const Sender& from, wire::Body& body);
  void notify(const LostPeer& lost) const;

 private:
  std::unique_ptr<Recipient<wire::ToStore>> store_;
  std::unique_ptr<Recipient<wire::ToAccounts>> accounts_;
  std::unique_ptr<Recipient<wire::ToScheduler>> scheduler_;
};

// The head's actors for one term, with their own platform, port and network. To the nodes they are a process
// that begins and ends with the term. Making one and destroying one both block.
class ElectedHead {
 public:
  ElectedHead(std::unique_ptr<Platform> platform, const client::Address& address, const HeadParts& parts);
  ~ElectedHead() { network_.close(); }

  // Whether its process has been frozen for so long that another may have been elected. From then on it
  // answers nothing, since its names may be out of date. Any thread may call it.
  bool has_stood_still();
  // The epoch of its own term, unless a node has told of a later one.
  int latest_epoch() const { return network_.epoch(); }

 private:
  void watch();

  const std::unique_ptr<Platform> platform_;
  Network network_{*platform_, wire::kHead};
  std::optional<HeadActors> head_;
  const std::shared_ptr<Mailbox> watcher_ = platform_->spawn(Threading::shared, nullptr);
  std::atomic<Instant> watched_;
  std::atomic<bool> stood_still_ = false;
};

}  // namespace troupe
