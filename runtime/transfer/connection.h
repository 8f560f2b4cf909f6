#pragma once

#include <future>
#include <optional>

#include "runtime/transfer/transfers.h"
#include "runtime/transfer/ucx_worker.h"

namespace troupe {

enum MessageId : unsigned { kAsk, kDeliver };

struct ActiveMessage {
  std::span<const std::byte> header;
  std::span<std::byte> data;  // in a rendezvous, this points at UCX's descriptor, with the data's size
  bool rendezvous = false;
};

struct Fetch {
  SocketAddress address;
  std::string source;
  std::string ask;
  size_t bytes = 0;
  Scatter into;  // a piece is emptied when it begins to arrive
  std::promise<std::string> transports;
};

// Either end of one transfer. UCX's callbacks refer to it until `operations` is 0.
struct Connection {
  void open(UcxWorker& worker, const ucp_ep_params_t& with);
  // An empty cause means success. Only the first call counts.
  void end(std::string cause);
  void close();

  // Only the receiver calls these two.
  void ask();
  ucs_status_t receive(UcxWorker& worker, const ActiveMessage& delivery);
  // Only the source calls this.
  void deliver(const std::vector<std::span<const std::byte>>& pieces);

  ucp_ep_h endpoint = nullptr;
  std::chrono::steady_clock::time_point deadline;
  int operations = 0;  // that UCX has yet to complete
  bool over = false;
  std::string error;

  std::optional<Fetch> fetch;
  size_t pieces_received = 0;
  std::string transports;

  std::optional<Payload> payload;
  std::vector<uint32_t> piece_numbers;  // the messages' headers
};

}  // namespace troupe
