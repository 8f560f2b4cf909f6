#include "runtime/transfer/ucx_link.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/common/error.h"
#include "runtime/transfer/ucx_worker.h"

namespace troupe {
namespace {

// A follower's first message is the secret and then its number, in one byte.
enum LinkMessage : unsigned { kIntroduce, kBytes };

// Messages are eager, so that they keep their order. UCX buffers each one whole, so a large send is cut up.
constexpr size_t kChunkBytes = 1 << 20;
constexpr size_t kMostStrangers = 64;
// Sleeping costs more than the wait for a collective usually lasts.
constexpr auto kSpinTime = std::chrono::microseconds(50);

class UcxLink final : public Link {
  using Time = std::chrono::steady_clock::time_point;

 public:
  explicit UcxLink(const LinkOptions& options)
      : options_(options), address_(options.host, 0), worker_(std::in_place, address_, /*unbuffered=*/true) {
    worker_->on_message(kIntroduce, this, receiver<&UcxLink::on_introduction>);
    worker_->on_message(kBytes, this, receiver<&UcxLink::on_bytes>);
  }

  ~UcxLink() override { close(); }

  Ticket listen(int shards) {
    shards_ = shards;
    secret_ = new_secret();
    const auto accept = [](ucp_conn_request_h request, void* self) {
      auto& link = *static_cast<UcxLink*>(self);
      if (link.ends_.size() >= kMostStrangers) return link.worker_->reject(request);
      link.open({.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request}, std::nullopt);
    };
    const int port =
        worker_->listen(address_, {accept, this}, "can't listen for a group's shards on " + options_.host);
    return {options_.host, port, secret_};
  }

  void connect(const Ticket& invitation, int shard) {
    const SocketAddress leader(invitation.host, invitation.port);
    open({.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
          .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
          .sockaddr = leader.for_ucx()},
         0);
    introduction_ = invitation.secret + static_cast<char>(shard);
  }

  void send(int shard, std::span<const std::byte> bytes) override {
    const std::lock_guard lock(use_);
    const End& end = reach(shard);
    for (size_t done = 0; done < bytes.size(); done += kChunkBytes) {
      transmit(end, kBytes, bytes.subspan(done, std::min(kChunkBytes, bytes.size() - done)));
    }
  }

  void receive(int shard, std::span<std::byte> bytes) override {
    const std::lock_guard lock(use_);
    End& end = reach(shard);
    while (!bytes.empty()) {
      wait_for(shard, deadline(), [&] { return end.unread() > 0; });
      const size_t count = std::min(bytes.size(), end.unread());
      std::copy_n(&end.inbox[end.read], count, bytes.data());
      bytes = bytes.subspan(count);
      if ((end.read += count) == end.inbox.size()) end.inbox.resize(end.read = 0);
    }
  }

  void await_leader() override {
    const std::lock_guard lock(use_);
    const End& end = reach(0);
    wait_for(0, Time::max(), [&] { return end.unread() > 0; });
  }

  void abort(const std::string& cause) override {
    set_broken(cause);
    std::call_once(aborted_, [&] {
      worker_->wake();
      const std::lock_guard lock(use_);  // whoever holds it wakes up, sees the cause and lets go
      close();
      worker_.reset();  // the other ends notice a closed endpoint only when its worker is gone
    });
  }

 private:
  struct End {
    UcxLink* link;
    std::optional<int> shard;  // none until it has shown the secret
    ucp_ep_h endpoint = nullptr;
    std::vector<std::byte> inbox;
    size_t read = 0;

    size_t unread() const { return inbox.size() - read; }
    void fail(ucs_status_t status) const {
      if (shard) link->set_broken(fmt::format("shard {} is gone: {}", *shard, ucs_status_string(status)));
    }
  };

  template <auto kMethod>
  static ucs_status_t receiver(void* self, const void*, size_t, void* data, size_t size,
                               const ucp_am_recv_param_t* how) {
    auto& link = *static_cast<UcxLink*>(self);
    if (!(how->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) || (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
      return UCS_OK;
    const auto end = std::ranges::find(link.ends_, how->reply_ep, &End::endpoint);
    if (end != link.ends_.end()) (link.*kMethod)(*end, std::span(static_cast<const std::byte*>(data), size));
    return UCS_OK;
  }

  void on_introduction(End& end, std::span<const std::byte> bytes) {
    if (end.shard || bytes.size() != secret_.size() + 1 ||
        CRYPTO_memcmp(bytes.data(), secret_.data(), secret_.size()) != 0)
      return;
    const int shard = std::to_integer<int>(bytes.back());
    if (shard > 0 && shard < shards_ && find(shard) == nullptr) end.shard = shard;
  }

  void on_bytes(End& end, std::span<const std::byte> bytes) {
    if (end.shard) end.inbox.insert(end.inbox.end(), bytes.begin(), bytes.end());
  }

  void open(const ucp_ep_params_t& with, std::optional<int> shard) {
    End& end = ends_.emplace_back(End{this, shard});
    end.endpoint = worker_->open(
        with,
        {[](void* self, ucp_ep_h, ucs_status_t status) { static_cast<End*>(self)->fail(status); }, &end});
  }

  End* find(int shard) {
    const auto end = std::ranges::find(ends_, std::optional(shard), &End::shard);
    return end == ends_.end() ? nullptr : &*end;
  }

  End& reach(int shard) {
    wait_for(shard, deadline(), [&] { return find(shard) != nullptr; });
    End& end = *find(shard);
    if (const std::string first = std::exchange(introduction_, {}); !first.empty())
      transmit(end, kIntroduce, std::as_bytes(std::span(first)));
    return end;
  }

  void transmit(const End& end, LinkMessage id, std::span<const std::byte> bytes) {
    const ucp_request_param_t with{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                   .flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY};
    ucs_status_ptr_t request =
        ucp_am_send_nbx(end.endpoint, id, nullptr, 0, bytes.data(), bytes.size(), &with);
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
      // If the wait throws it has closed the endpoint, which ends UCX's use of the bytes.
      const std::unique_ptr<void, decltype(&ucp_request_free)> pending(request, ucp_request_free);
      wait_for(*end.shard, deadline(),
               [&] { return (status = ucp_request_check_status(request)) != UCS_INPROGRESS; });
    }
    if (status != UCS_OK) end.fail(status);
    throw_if_broken();
  }

  Time deadline() const { return std::chrono::steady_clock::now() + options_.patience; }

  void wait_for(int shard, Time until, const auto& done) {
    const Time sleep_from = std::chrono::steady_clock::now() + kSpinTime;
    for (throw_if_broken(); !done(); throw_if_broken()) {
      if (ucp_worker_progress(worker_->get()) != 0) continue;
      const Time now = std::chrono::steady_clock::now();
      if (now > until) {
        set_broken(fmt::format("shard {} has not answered for {} ms", shard, options_.patience.count()));
      } else if (now > sleep_from) {
        worker_->wait(100);
      }
    }
  }

  void set_broken(const std::string& cause) {
    const std::lock_guard lock(cause_mutex_);
    if (!cause_) cause_ = cause;
  }

  void throw_if_broken() {
    std::unique_lock lock(cause_mutex_);
    if (!cause_) return;
    lock.unlock();  // the cause is set for good
    close();
    throw Error(ErrorKind::unavailable, *cause_);
  }

  void close() {
    for (End& end : ends_) {
      if (end.endpoint == nullptr) continue;
      const ucp_request_param_t with{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = UCP_EP_CLOSE_FLAG_FORCE};
      ucs_status_ptr_t request = ucp_ep_close_nbx(std::exchange(end.endpoint, nullptr), &with);
      if (!UCS_PTR_IS_PTR(request)) continue;
      while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker_->get());
      ucp_request_free(request);
    }
  }

  const LinkOptions options_;
  const SocketAddress address_;
  std::mutex use_;                   // held by whoever calls UCX
  std::optional<UcxWorker> worker_;  // until abort()
  std::once_flag aborted_;
  std::list<End> ends_;
  int shards_ = 0;
  std::string secret_;        // the leader's
  std::string introduction_;  // a follower's, until it is sent
  std::mutex cause_mutex_;
  std::optional<std::string> cause_;
};

}  // namespace

LeaderLink listen_for_followers(const LinkOptions& options, int shards) {
  auto link = std::make_shared<UcxLink>(options);
  Ticket invitation = link->listen(shards);
  return {std::move(link), std::move(invitation)};
}

std::shared_ptr<Link> connect_to_leader(const LinkOptions& options, const Ticket& invitation, int shard) {
  auto link = std::make_shared<UcxLink>(options);
  link->connect(invitation, shard);
  return link;
}

}  // namespace troupe
