// A fetch has a connection of its own: the receiver connects and sends its ticket's secret, and the source
// answers with the payload. Either side ends a transfer by closing the connection by force, and lets go of
// its buffer only when UCX has completed the operation that uses it.

#include "runtime/transfer/transfers.h"

#include <xxhash.h>

#include <algorithm>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/common/error.h"
#include "runtime/transfer/ucx_worker.h"

namespace troupe {
namespace {

using Clock = std::chrono::steady_clock;

enum MessageId : unsigned { kAsk, kDeliver };
constexpr size_t kMaxConnections = 1024;

uint64_t checksum_of(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

struct Offer {
  Payload payload;
  Clock::time_point expires;
};

struct Fetch {
  SocketAddress address;
  std::string source;
  std::string secret;
  std::span<std::byte> into;
  std::promise<std::string> transports;
};

struct Connection {
  ucp_ep_h endpoint = nullptr;
  Clock::time_point deadline;
  int operations = 0;  // that UCX has yet to complete
  bool over = false;
  std::string error;
  std::optional<Fetch> fetch;  // at the receiver
  bool receiving = false;
  std::string transports;
  std::optional<Payload> payload;  // at the source

  void end(std::string cause) {
    if (!std::exchange(over, true)) error = std::move(cause);
  }

  // An operation that UCX completes at once gets no callback.
  template <class Completion>
  void track(ucs_status_ptr_t request, Completion complete) {
    ++operations;
    if (!UCS_PTR_IS_PTR(request)) complete(nullptr, UCS_PTR_STATUS(request), this);
  }

  static void on_done(void* request, ucs_status_t status, void* self) {
    auto& connection = *static_cast<Connection*>(self);
    --connection.operations;
    if (status != UCS_OK) connection.end(ucs_status_string(status));
    if (request) ucp_request_free(request);
  }

  static void on_received(void* request, ucs_status_t status, void* self) {
    on_done(request, status, self);
    static_cast<Connection*>(self)->end("");
  }

  ucp_request_param_t parameters(uint32_t flags) {
    return {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
        .flags = flags,
        .cb = {.send = on_done},
        .user_data = this};
  }

  void open(UcxWorker& worker, const ucp_ep_params_t& with) {
    const auto on_failure = [](void* self, ucp_ep_h, ucs_status_t status) {
      static_cast<Connection*>(self)->end(ucs_status_string(status));
    };
    endpoint = worker.open(with, {on_failure, this});
  }

  void send(MessageId id, const void* data, size_t size, uint32_t flags) {
    const ucp_request_param_t with = parameters(flags | UCP_AM_SEND_FLAG_REPLY);
    track(ucp_am_send_nbx(endpoint, id, nullptr, 0, data, size, &with), on_done);
  }

  void close() {
    const ucp_request_param_t with = parameters(UCP_EP_CLOSE_FLAG_FORCE);
    track(ucp_ep_close_nbx(std::exchange(endpoint, nullptr), &with), on_done);
  }
};

}  // namespace

// Its thread makes every UCX call.
class Transfers::Loop {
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
    worker_.wake();
  }

  template <auto kMethod>
  void handle(MessageId id) {
    worker_.on_message(
        id, this,
        [](void* self, const void*, size_t, void* data, size_t size, const ucp_am_recv_param_t* how) {
          auto& loop = *static_cast<Loop*>(self);
          if (!(how->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP)) return UCS_OK;
          const auto found = std::ranges::find(loop.connections_, how->reply_ep, &Connection::endpoint);
          if (found == loop.connections_.end() || found->over) return UCS_OK;
          return (loop.*kMethod)(*found, data, size, (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
        });
  }

  void listen() {
    const auto on_request = [](ucp_conn_request_h request, void* self) {
      static_cast<Loop*>(self)->accept(request);
    };
    listener_ =
        worker_.listen(address_, {on_request, this},
                       fmt::format("can't listen for transfers on {}:{}", options_.host, options_.port));
    port_ = port_of(listener_);
  }

  Clock::time_point deadline_for(size_t bytes) const {
    constexpr size_t kSlowestBytesPerMillisecond = 20'000;
    return Clock::now() + options_.patience + std::chrono::milliseconds(bytes / kSlowestBytesPerMillisecond);
  }

  void accept(ucp_conn_request_h request) {
    if (connections_.size() >= kMaxConnections) {
      ucp_listener_reject(listener_, request);
      return;
    }
    Connection& connection = connections_.emplace_back();
    connection.deadline = deadline_for(0);
    connection.open(worker_, {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
  }

  void connect(Fetch fetch) {
    Connection& connection = connections_.emplace_back();
    connection.deadline = deadline_for(fetch.into.size());
    const Fetch& kept = connection.fetch.emplace(std::move(fetch));
    connection.open(worker_, {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                              .sockaddr = kept.address.for_ucx()});
    if (!connection.over)
      connection.send(kAsk, kept.secret.data(), kept.secret.size(), UCP_AM_SEND_FLAG_EAGER);
  }

  ucs_status_t on_ask(Connection& connection, void* data, size_t size, bool rendezvous) {
    const bool well_formed = !connection.fetch && !connection.payload && !rendezvous && size == kSecretBytes;
    std::optional<Payload> payload;
    if (well_formed) payload = redeem({static_cast<const char*>(data), size});
    if (!payload) {
      connection.end("no such ticket");
      return UCS_OK;
    }
    const std::span bytes = connection.payload.emplace(std::move(*payload)).bytes;
    connection.deadline = deadline_for(bytes.size());
    connection.send(kDeliver, bytes.data(), bytes.size(), UCP_AM_SEND_FLAG_RNDV);
    return UCS_OK;
  }

  ucs_status_t on_deliver(Connection& connection, void* data, size_t size, bool rendezvous) {
    if (!connection.fetch || connection.receiving || !rendezvous || size != connection.fetch->into.size()) {
      connection.end("it sent something other than the ticket's payload");
      return UCS_OK;
    }
    connection.receiving = true;
    connection.transports = transports_of(connection.endpoint);
    ucp_request_param_t with = connection.parameters(0);
    with.cb.recv_am = [](void* request, ucs_status_t status, size_t, void* self) {
      Connection::on_received(request, status, self);
    };
    connection.track(ucp_am_recv_data_nbx(worker_.get(), data, connection.fetch->into.data(), size, &with),
                     Connection::on_received);
    return UCS_INPROGRESS;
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
    ucp_listener_destroy(listener_);
  }

  const TransferOptions options_;
  const SocketAddress address_;
  UcxWorker worker_;
  ucp_listener_h listener_ = nullptr;
  int port_ = 0;
  std::list<Connection> connections_;

  std::mutex mutex_;  // guards the four below
  std::map<std::string, Offer> offers_;
  std::vector<Fetch> new_fetches_;
  std::vector<std::string> aborted_;
  bool closed_ = false;

  std::thread thread_;
};

Transfers::Transfers(const TransferOptions& options) : loop_(std::make_unique<Loop>(options)) {}
Transfers::~Transfers() = default;

std::string Transfers::ucx_version() {
  unsigned major = 0, minor = 0, release = 0;
  ucp_get_version(&major, &minor, &release);
  return fmt::format("{}.{}", major, minor);
}

Ticket Transfers::offer(Payload payload) { return loop_->offer(std::move(payload)); }

std::string Transfers::fetch(const Ticket& ticket, std::span<std::byte> into, const std::string& source) {
  if (const auto own = loop_->redeem(ticket.secret); own && own->bytes.size() == into.size()) {
    std::ranges::copy(own->bytes, into.begin());
    return "";
  }
  try {
    Fetch fetch{SocketAddress(ticket.host, ticket.port), source, ticket.secret, into};
    std::future<std::string> outcome = fetch.transports.get_future();
    loop_->start(std::move(fetch));
    std::string transports = outcome.get();
    if (ticket.checksum && *ticket.checksum != checksum_of(into)) refuse("its checksum is wrong");
    return transports;
  } catch (const Error& error) {
    fail(ErrorKind::unavailable, "the transfer from {}:{} failed: {}", ticket.host, ticket.port,
         error.what());
  }
}

void Transfers::abort(const std::string& source) { loop_->abort(source); }
void Transfers::close() { loop_->close(); }

}  // namespace troupe
