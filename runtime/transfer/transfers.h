#pragma once

#include <chrono>
#include <memory>
#include <span>

#include "runtime/transfer/ticket.h"

namespace troupe {

struct Payload {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;  // of `bytes`; held until they have left or the ticket has expired
  bool carries_checksum = false;      // the receiver verifies it, so a second one would only cost time
};

struct TransferOptions {
  std::string host = "127.0.0.1";  // only its interface, and RDMA devices, are used
  int port = 0;                    // 0: any
  std::chrono::milliseconds ticket_life{10000};
  // A transfer may take this long, and a second more for each 20 MB.
  std::chrono::milliseconds patience{10000};
};

// Moves bytes between nodes by UCX active messages. Any thread may call it.
class Transfers {
 public:
  // Throws an Error that names the cause if it can't listen.
  explicit Transfers(const TransferOptions& options);
  ~Transfers();

  // Peers of different versions can't connect.
  static std::string ucx_version();

  // Reads the whole payload, unless it carries its checksum.
  Ticket offer(Payload payload);

  // Blocks until `into`, of ticket.bytes bytes, is filled and checked. Returns the transports used, or "" for
  // one of our own tickets, which is a plain copy. Throws Error(unavailable), after which nothing writes to
  // `into`. `source` is any name, for abort().
  std::string fetch(const Ticket& ticket, std::span<std::byte> into, const std::string& source = {});

  // Fails the running fetches from a source that is known to be gone, which UCX may be slow to notice.
  void abort(const std::string& source);
  // Fails all fetches, now and later.
  void close();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace troupe
