#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/transfer/ticket.h"

namespace troupe {

struct Payload {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;  // of `bytes`; held until they have left or the ticket has expired
  bool carries_checksum = false;      // the receiver verifies it, so a second one would only cost time
};

inline constexpr size_t kMaxPieces = 4096;

// Places that take a payload's bytes, one after the other.
struct Scatter {
  struct Piece {
    std::span<std::byte> bytes;  // not empty
    bool on_gpu = false;
  };
  std::vector<Piece> pieces;
  std::function<void()> prepare_thread;  // runs on UCX's thread, which may need a current GPU
};

struct TransferOptions {
  std::string host = "127.0.0.1";  // only its interface, and RDMA devices, are used
  int port = 0;                    // 0: any
  std::chrono::milliseconds ticket_life{10000};
  // A transfer may take this long, and a second more for each 20 MB.
  std::chrono::milliseconds patience{10000};
  int gpus = 1;  // that the process uses
};

// UCX supports several GPUs in one process from release 1.19.
bool ucx_handles_gpus(unsigned major, unsigned minor, int gpus);

// Moves bytes between nodes by UCX active messages. Any thread may call it.
class Transfers {
 public:
  // Throws an Error that names the cause if it can't listen.
  explicit Transfers(const TransferOptions& options);
  ~Transfers();

  // Peers of different versions can't connect.
  static std::string ucx_version();

  // Whether this build of UCX can write to each of the process's GPUs.
  bool reaches_gpu_memory() const;

  // Reads the whole payload, unless it carries its checksum.
  Ticket offer(Payload payload);

  // Blocks until `into`, of ticket.bytes bytes, is filled and checked. Returns the transports used, or "" for
  // one of our own tickets, which is a plain copy. Throws Error(unavailable), after which nothing writes to
  // `into`. `source` is any name, for abort().
  std::string fetch(const Ticket& ticket, std::span<std::byte> into, const std::string& source = {});
  // The same for up to kMaxPieces pieces, which the caller must check itself.
  std::string fetch(const Ticket& ticket, Scatter into, const std::string& source = {});

  // Fails the running fetches from a source that is known to be gone, which UCX may be slow to notice.
  void abort(const std::string& source);
  // Fails all fetches, now and later.
  void close();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace troupe
