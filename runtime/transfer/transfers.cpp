// Each fetch has a connection of its own. The receiver connects, and sends its ticket's secret and the sizes
// of all its pieces but the last. The source answers with one message for each piece, since only contiguous
// bytes go by RDMA. Either side ends a transfer by closing the connection by force. It lets go of its buffer
// only when UCX has completed the operations that use it.

#include "runtime/transfer/transfers.h"

#include <spdlog/spdlog.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/common/error.h"
#include "runtime/transfer/connection.h"

namespace troupe {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxConnections = 1024;

uint64_t checksum_of(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

[[noreturn]] void fail_transfer(const Ticket& ticket, std::string_view cause) {
  fail(ErrorKind::unavailable, "the transfer from {}:{} failed: {}", ticket.host, ticket.port, cause);
}

struct Offer {
  Payload payload;
  Clock::time_point expires;
};

std::string ask_for(const Ticket& ticket, const Scatter& into) {
  std::string ask = ticket.secret;
  for (size_t piece = 0; piece + 1 < into.pieces.size(); ++piece) {
    const uint64_t size = into.pieces[piece].bytes.size();
    ask.append(reinterpret_cast<const char*>(&size), sizeof size);
  }
  return ask;
}

// Cuts a payload by the sizes that the receiver sent. Empty if they leave nothing for the last piece.
std::vector<std::span<const std::byte>> cut(std::span<const std::byte> rest,
                                            std::span<const std::byte> sizes) {
  std::vector<std::span<const std::byte>> pieces;
  for (uint64_t size = 0; sizes.size() >= sizeof size; sizes = sizes.subspan(sizeof size)) {
    std::memcpy(&size, sizes.data(), sizeof size);
    if (size >= rest.size()) return {};
    pieces.push_back(rest.first(size));
    rest = rest.subspan(size);
  }
  pieces.push_back(rest);
  return pieces;
}

}  // namespace

bool ucx_handles_gpus(unsigned major, unsigned minor, int gpus) {
  return gpus <= 1 || std::pair(major, minor) >= std::pair(1U, 19U);
}

// Its thread makes every UCX call.
class UcxTransfers::Loop {
 public:
  explicit Loop(const TransferOptions& options)
      : options_(options), address_(options.host, options.port), worker_(address_) {
    handle<&Loop::on_ask>(kAsk);
    handle<&Loop::on_deliver>(kDeliver);
    listen();
    thread_ = std::thread([this] { run(); });
  }

  ~Loop() {
    close();
    thread_.join();
  }

  bool reaches_gpu_memory() const {
    unsigned major = 0, minor = 0, release = 0;
    ucp_get_version(&major, &minor, &release);
    if (!worker_.reaches_gpu_memory()) return false;
    if (ucx_handles_gpus(major, minor, options_.gpus)) return true;
    spdlog::info("adapters land in RAM first: several GPUs in one node need UCX 1.19, and this is {}",
                 ucx_version());
    return false;
  }

  Ticket offer(Payload payload) {
    Ticket ticket{options_.host, port_, new_secret(), payload.bytes.size()};
    if (!payload.carries_checksum) ticket.checksum = checksum_of(payload.bytes);
    tell([&] { offers_[ticket.secret] = {std::move(payload), Clock::now() + options_.ticket_life}; });
    return ticket;
  }

  std::optional<Payload> redeem(const std::string& secret) {
    const std::lock_guard lock(mutex_);
    auto offer = offers_.extract(secret);
    if (!offer || offer.mapped().expires < Clock::now()) return std::nullopt;
    return std::move(offer.mapped().payload);
  }

  void start(Fetch fetch) {
    tell([&] {
      if (closed_) fail(ErrorKind::unavailable, "the node is stopping");
      new_fetches_.push_back(std::move(fetch));
    });
  }

  void abort(const std::string& source) {
    tell([&] { aborted_.push_back(source); });
  }

  void close() {
    tell([&] { closed_ = true; });
  }

 private:
  template <class Edit>
  void tell(Edit edit) {
    const std::lock_guard lock(mutex_);
    edit();
    if (worker_.get()) worker_.wake();
  }

  template <auto kMethod>
  void handle(MessageId id) {
    worker_.on_message(id, this,
                       [](void* self, const void* header, size_t header_size, void* data, size_t size,
                          const ucp_am_recv_param_t* how) {
                         auto& loop = *static_cast<Loop*>(self);
                         if (!(how->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP)) return UCS_OK;
                         const auto found =
                             std::ranges::find(loop.connections_, how->reply_ep, &Connection::endpoint);
                         if (found == loop.connections_.end() || found->over) return UCS_OK;
                         const ActiveMessage message{{static_cast<const std::byte*>(header), header_size},
                                                     {static_cast<std::byte*>(data), size},
                                                     (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0};
                         return (loop.*kMethod)(*found, message);
                       });
  }

  void listen() {
    const auto on_request = [](ucp_conn_request_h request, void* self) {
      static_cast<Loop*>(self)->accept(request);
    };
    port_ = worker_.listen(address_, {on_request, this},
                           fmt::format("can't listen for transfers on {}:{}", options_.host, options_.port));
  }

  Clock::time_point deadline_for(size_t bytes) const {
    constexpr size_t kSlowestBytesPerMillisecond = 20'000;
    return Clock::now() + options_.patience + std::chrono::milliseconds(bytes / kSlowestBytesPerMillisecond);
  }

  void accept(ucp_conn_request_h request) {
    if (connections_.size() >= kMaxConnections) return worker_.reject(request);
    Connection& connection = connections_.emplace_back();
    connection.deadline = deadline_for(0);
    connection.open(worker_, {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
  }

  void connect(Fetch fetch) {
    Connection& connection = connections_.emplace_back();
    connection.deadline = deadline_for(fetch.bytes);
    const Fetch& kept = connection.fetch.emplace(std::move(fetch));
    try {
      if (kept.into.prepare_thread) kept.into.prepare_thread();
    } catch (const std::exception& error) {
      return connection.end(error.what());
    }
    connection.open(worker_, {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                              .sockaddr = kept.address.for_ucx()});
    if (!connection.over) connection.ask();
  }

  ucs_status_t on_ask(Connection& connection, const ActiveMessage& ask) {
    const bool well_formed = !connection.fetch && !connection.payload && !ask.rendezvous &&
                             ask.data.size() >= kSecretBytes &&
                             ask.data.size() < kSecretBytes + kMaxPieces * sizeof(uint64_t);
    if (well_formed)
      connection.payload = redeem({reinterpret_cast<const char*>(ask.data.data()), kSecretBytes});
    if (!well_formed || !connection.payload) {
      connection.end("no such ticket");
      return UCS_OK;
    }
    connection.deadline = deadline_for(connection.payload->bytes.size());
    connection.deliver(cut(connection.payload->bytes, ask.data.subspan(kSecretBytes)));
    return UCS_OK;
  }

  ucs_status_t on_deliver(Connection& connection, const ActiveMessage& delivery) {
    return connection.receive(worker_, delivery);
  }

  // Closes and forgets the connections that are over.
  void sweep() {
    const auto now = Clock::now();
    std::erase_if(connections_, [&](Connection& connection) {
      if (now > connection.deadline) connection.end("it took too long");
      if (connection.over && connection.endpoint) connection.close();
      if (!connection.over || connection.operations > 0) return false;
      if (!connection.fetch) return true;
      std::promise<std::string>& result = connection.fetch->transports;
      if (connection.error.empty()) {
        result.set_value(connection.transports);
      } else {
        result.set_exception(std::make_exception_ptr(Error(ErrorKind::unavailable, connection.error)));
      }
      return true;
    });
  }

  void run() {
    for (;;) {
      std::unique_lock lock(mutex_);
      std::erase_if(offers_, [now = Clock::now()](const auto& offer) { return offer.second.expires < now; });
      std::vector<Fetch> fetches = std::exchange(new_fetches_, {});
      const std::vector<std::string> aborted = std::exchange(aborted_, {});
      const bool closed = closed_, offering = !offers_.empty();
      lock.unlock();

      for (Fetch& fetch : fetches) connect(std::move(fetch));
      for (Connection& connection : connections_) {
        if (closed) connection.end("the node is stopping");
        if (connection.fetch && std::ranges::count(aborted, connection.fetch->source)) {
          connection.end("its node is gone");
        }
      }
      const bool progressed = ucp_worker_progress(worker_.get()) != 0;
      sweep();
      if (closed && connections_.empty()) break;
      if (progressed) continue;
      const bool closing = std::ranges::any_of(connections_, &Connection::over);
      worker_.wait(closing ? 1 : offering || !connections_.empty() ? 100 : -1);
    }
    const std::lock_guard lock(mutex_);
    worker_.stop();
  }

  const TransferOptions options_;
  const SocketAddress address_;
  UcxWorker worker_;
  int port_ = 0;
  std::list<Connection> connections_;

  std::mutex mutex_;  // guards the four below
  std::map<std::string, Offer> offers_;
  std::vector<Fetch> new_fetches_;
  std::vector<std::string> aborted_;
  bool closed_ = false;

  std::thread thread_;
};

UcxTransfers::UcxTransfers(const TransferOptions& options) : loop_(std::make_unique<Loop>(options)) {}
UcxTransfers::~UcxTransfers() = default;

std::string ucx_version() {
  unsigned major = 0, minor = 0, release = 0;
  ucp_get_version(&major, &minor, &release);
  return fmt::format("{}.{}", major, minor);
}

bool UcxTransfers::reaches_gpu_memory() const { return loop_->reaches_gpu_memory(); }

Ticket UcxTransfers::offer(Payload payload) { return loop_->offer(std::move(payload)); }

std::string UcxTransfers::fetch(const Ticket& ticket, std::span<std::byte> into, const std::string& source) {
  if (const auto own = loop_->redeem(ticket.secret); own && own->bytes.size() == into.size()) {
    std::ranges::copy(own->bytes, into.begin());
    return "";
  }
  std::string transports = fetch(ticket, Scatter{.pieces = {{.bytes = into}}}, source);
  if (ticket.checksum && *ticket.checksum != checksum_of(into))
    fail_transfer(ticket, "its checksum is wrong");
  return transports;
}

std::string UcxTransfers::fetch(const Ticket& ticket, Scatter into, const std::string& source) try {
  Fetch fetch{SocketAddress(ticket.host, ticket.port), source, ask_for(ticket, into), ticket.bytes,
              std::move(into)};
  std::future<std::string> outcome = fetch.transports.get_future();
  loop_->start(std::move(fetch));
  return outcome.get();
} catch (const Error& error) {
  fail_transfer(ticket, error.what());
}

void UcxTransfers::abort(const std::string& source) { loop_->abort(source); }
void UcxTransfers::close() { loop_->close(); }

}  // namespace troupe
