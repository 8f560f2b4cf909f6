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

// Peers of different versions can't connect.
std::string ucx_version();

// Moves bytes between nodes. Any thread may call it.
class Transfers {
 public:
  virtual ~Transfers() = default;

  // Whether it can write to each of the process's GPUs.
  virtual bool reaches_gpu_memory() const = 0;

  // Reads the whole payload, unless it carries its checksum.
  virtual Ticket offer(Payload payload) = 0;

  // Blocks until `into`, of ticket.bytes bytes, is filled and checked. Returns the transports used, or "" for
  // one of our own tickets, which is a plain copy. Throws Error(unavailable), after which nothing writes to
  // `into`. `source` is any name, for abort().
  virtual std::string fetch(const Ticket& ticket, std::span<std::byte> into,
                            const std::string& source = {}) = 0;
  // The same for up to kMaxPieces pieces, which the caller must check itself.
  virtual std::string fetch(const Ticket& ticket, Scatter into, const std::string& source = {}) = 0;

  // Fails the running fetches from a source that is known to be gone, which UCX may be slow to notice.
  virtual void abort(const std::string& source) = 0;
  // Fails all fetches, now and later.
  virtual void close() = 0;
};

// Moves the payloads as UCX's active messages.
class UcxTransfers final : public Transfers {
 public:
  // Throws an Error that names the cause if it can't listen.
  explicit UcxTransfers(const TransferOptions& options);
  ~UcxTransfers() override;

  bool reaches_gpu_memory() const override;
  Ticket offer(Payload payload) override;
  std::string fetch(const Ticket& ticket, std::span<std::byte> into, const std::string& source = {}) override;
  std::string fetch(const Ticket& ticket, Scatter into, const std::string& source = {}) override;
  void abort(const std::string& source) override;
  void close() override;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace troupe
