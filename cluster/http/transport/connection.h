#pragma once

// Part of server.cpp, which alone includes it: Asio and Beast are slow to compile.

#include <fmt/core.h>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/basic_dynamic_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <deque>
#include <limits>

#include "cluster/http/transport/server.h"

namespace troupe::http {

namespace asio = boost::asio;
namespace beast = boost::beast;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;

inline bool is_loopback(const asio::ip::address& address) {
  if (address.is_v6() && address.to_v6().is_v4_mapped()) {
    return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).is_loopback();
  }
  return address.is_loopback();
}

// A connection keeps the settings with which it began.
struct ConnectionSettings {
  ServerOptions options;
  std::unique_ptr<asio::ssl::context> tls;
};

// What a server keeps until it closes.
class OpenChannel : public Channel {
 public:
  // Ends the reply under way with an error, and closes once that is sent.
  virtual void cut(const std::string& cause) = 0;
  virtual void drop() = 0;
};

// Serves one client's requests in turn. It always has a read under way, so it sees at once when the client
// leaves.
class Connection final : public OpenChannel, public std::enable_shared_from_this<Connection> {
 public:
  struct Owner {
    std::shared_ptr<const ConnectionSettings> settings;
    const Server::Handler& handler;
    std::shared_ptr<Loop> loop;
    std::shared_ptr<Room> seats;
    // What a stopping server waits for, to hold until the reply is sent. Null if it takes no more requests.
    std::function<std::shared_ptr<void>()> begin_request;
    std::function<void(OpenChannel&)> on_closed;
    // Runs the read of a body's next piece in its tenant's turn, and within a tenant the oldest request's
    // first.
    std::function<void(const Share&, Clock::time_point began, Task)> pace;
  };

  Connection(Tcp::socket socket, Owner owner)
      : owner_(std::move(owner)),
        options_(owner_.settings->options),
        socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        seat_(owner_.seats),
        unsent_(options_.memory) {
    if (owner_.settings->tls) tls_.emplace(socket_, *owner_.settings->tls);
  }

  void start() {
    ErrorCode error;
    socket_.set_option(Tcp::no_delay(true), error);
    const Tcp::endpoint peer = socket_.remote_endpoint(error);
    from_loopback_ = !error && is_loopback(peer.address());
    peer_ = peer.address().to_string();
    // Until a request shows its tenant, this connection is the first to lose its seat.

    seat_.assign(share_, from_any_thread([](Connection& self) { self.stand_up(); }));
    unsent_.assign(share_, from_any_thread([](Connection& self) { self.drop(); }));
    surplus_ = !seat_.resize(1);
    expect_request();
    watch();
    if (!tls_) return read();
    tls_->async_handshake(asio::ssl::stream_base::server,
                          Completion{shared_from_this(), &Connection::on_read});
  }

  void cut(const std::string& cause) override {
    retiring_ = true;
    if (phase_ == Phase::head || phase_ == Phase::lingering) return drop();
    if (const auto exchange = exchange_) exchange->cut(cause);
  }

  void drop() override {
    if (phase_ == Phase::closed) return;
    const auto self = shared_from_this();
    phase_ = Phase::closed;
    ErrorCode ignored;
    socket_.close(ignored);
    timer_.cancel();
    seat_.release();
    request_.reset();
    if (const auto exchange = std::exchange(exchange_, nullptr)) exchange->close(false);
    owner_.on_closed(*this);
  }

  void start_body() override {
    phase_ = Phase::body;
    renew_deadline();
    later(&Connection::advance);
  }

  void pause_body() override { phase_ = Phase::handling; }

  bool take_seat(const Share& share) override {
    share_ = share;
    if (!std::exchange(identified_, true)) seat_.release();
    seat_.assign(share, from_any_thread([](Connection& self) {
                   self.cut("this tenant holds more than its share of the connections (limits.connections)");
                 }));
    unsent_.assign(share, from_any_thread([](Connection& self) { self.drop(); }));
    surplus_ = !seat_.resize(1);
    return !surplus_;
  }

  bool can_stay_open() const override { return parser_->is_done() && !retiring_ && !surplus_; }

  std::string_view reason_phrase(int status) const override {
    return beast::http::obsolete_reason(beast::http::int_to_status(status));
  }

  void send(std::string bytes) override {
    if (bytes.empty()) return;
    // Waiting for the loop's next turn joins this turn's pieces into one write.
    if (backlog_.empty() && sending_.empty()) later(&Connection::flush);
    backlog_bytes_ += bytes.size();
    if (!backlog_.empty() && backlog_.back().size() + bytes.size() <= kJoinedBytes) {
      backlog_.back() += bytes;
    } else {
      backlog_.push_back(std::move(bytes));
    }
  }

  void end_reply(bool stay_open) override {
    exchange_ = nullptr;
    phase_ = Phase::flushing;
    retiring_ |= !stay_open;
    later(&Connection::flush);
  }

 private:
  enum class Phase {
    head,
    handling,  // the body is not wanted yet, or has been read
    body,
    flushing,   // the reply is whole and on its way
    lingering,  // closing with input unread would reset the connection, and the client could lose the reply
    closed,
  };

  // One handler type for every operation, so that Asio's templates are instantiated once.
  struct Completion {
    std::shared_ptr<Connection> connection;
    void (Connection::*step)(size_t);

    void operator()(const ErrorCode& error, size_t bytes = 0) const {
      if (error || connection->phase_ == Phase::closed) return connection->drop();
      (*connection.*step)(bytes);
    }
  };

  static constexpr size_t kHeadReadBytes = 4 << 10;
  static constexpr size_t kBodyReadBytes = 64 << 10;
  static constexpr size_t kJoinedBytes = 256 << 10;  // longer pieces are not worth copying
  static constexpr size_t kBytesPerDeadline = 1 << 20;
  static constexpr auto kShortTimeout = std::chrono::seconds(5);

  void later(void (Connection::*step)()) {
    asio::post(socket_.get_executor(), [self = shared_from_this(), step] {
      if (self->phase_ != Phase::closed) (*self.*step)();
    });
  }

  Task from_any_thread(void (*action)(Connection&)) {
    return [action, weak = weak_from_this(), loop = owner_.loop] {
      loop->post([=] {
        if (const auto self = weak.lock()) action(*self);
      });
    };
  }

  // The seat is lost. A request may be on its way, so the client has a short while to show its tenant.
  void stand_up() {
    if (identified_) return;
    surplus_ = true;
    read_deadline_ = std::min(read_deadline_, Clock::now() + kShortTimeout);
  }

  void expect_request() {
    phase_ = Phase::head;
    request_.reset();
    // The longest idle goes first, and after the idle ones the newest request.
    seat_.expendability = std::numeric_limits<int64_t>::max() - Clock::now().time_since_epoch().count();
    parser_.emplace();
    parser_->header_limit(kMaxHeadBytes);
    parser_->body_limit(std::numeric_limits<uint64_t>::max());  // each route has its own
    input_.shrink_to_fit();
    renew_deadline();
  }

  void renew_deadline() {
    const bool brief = surplus_ || phase_ == Phase::lingering;
    read_deadline_ = Clock::now() + (brief ? kShortTimeout : options_.client_timeout);
    bytes_since_renewal_ = 0;
  }

  void watch() {
    timer_.expires_after(std::chrono::seconds(1));
    timer_.async_wait(Completion{shared_from_this(), &Connection::on_tick});
  }

  void on_tick(size_t) {
    const auto now = Clock::now();
    const bool awaits_input = phase_ == Phase::head || phase_ == Phase::body || phase_ == Phase::lingering;
    if ((awaits_input && now > read_deadline_) || (!sending_.empty() && now > write_deadline_)) return drop();
    if (backlog_bytes_ > options_.max_backlog_bytes) return drop();
    if (!unsent_.resize(sending_.size() + backlog_bytes_)) return drop();
    watch();
    if (const auto exchange = exchange_) exchange->tick(now);
  }

  void read() {
    if (reading_ || phase_ == Phase::closed || input_.size() > kMaxHeadBytes) return;
    reading_ = true;
    // A short body needs no turn.
    const bool bulk = phase_ == Phase::lingering || (phase_ == Phase::body && bytes_since_renewal_ > 0);
    if (!bulk) return read_up_to(kHeadReadBytes);
    owner_.pace(share_, began_, [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->read_up_to(kBodyReadBytes);
    });
  }

  void read_up_to(size_t bytes) {
    if (phase_ == Phase::closed) return;
    landing_.resize(bytes);
    landing_.shrink_to_fit();
    const Completion done{shared_from_this(), &Connection::on_read};
    tls_ ? tls_->async_read_some(asio::buffer(landing_), done)
         : socket_.async_read_some(asio::buffer(landing_), done);
  }

  void on_read(size_t bytes) {
    reading_ = false;
    if (phase_ != Phase::lingering) input_.append(landing_.data(), bytes);
    if (phase_ == Phase::body && (bytes_since_renewal_ += bytes) >= kBytesPerDeadline) renew_deadline();
    advance();
  }

  void advance() {
    if (phase_ == Phase::head) parse_head();
    if (phase_ == Phase::body) parse_body();
    read();
  }

  // False if the input is malformed, which has then been answered.
  bool parse_some() {
    if (input_.empty() || parser_->is_done()) return true;
    ErrorCode error;
    try {
      input_.erase(0, parser_->put(asio::buffer(input_), error));
    } catch (const std::length_error&) {  // Beast's answer to a trailer of over 64 KiB
      error = beast::http::error::header_limit;
    }
    if (error == beast::http::error::need_more && input_.size() > kMaxHeadBytes) {
      error = beast::http::error::header_limit;
    }
    if (!error || error == beast::http::error::need_more) return true;
    if (error == beast::http::error::header_limit) {
      turn_away(431, fmt::format("the request's headers are longer than {} bytes", kMaxHeadBytes));
    } else {
      turn_away(400, fmt::format("the request is not valid HTTP: {}", error.message()));
    }
    return false;
  }

  void parse_head() {
    if (!parse_some() || !parser_->is_header_done()) return;
    request_ = owner_.begin_request();
    if (!request_) return turn_away(503, "the server is stopping; try again");
    began_ = Clock::now();
    seat_.expendability = began_.time_since_epoch().count();
    const auto& message = parser_->get();
    // Beast would take such a request's body for the next request.
    if (message.count(beast::http::field::transfer_encoding) > 0 && !parser_->chunked()) {
      return turn_away(400, "the only Transfer-Encoding that is supported is chunked");
    }
    RequestHead head{.method = std::string(message.method_string()),
                     .target = std::string(message.target()),
                     .from_loopback = from_loopback_,
                     .http_1_1 = message.version() == 11,
                     .keep_alive = parser_->keep_alive(),
                     .peer = peer_};
    if (const auto length = parser_->content_length()) head.content_length = *length;
    for (const auto& field : message) {
      std::string name(field.name_string());
      for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
      head.headers.emplace(std::move(name), field.value());
    }
    phase_ = Phase::handling;
    const auto exchange = exchange_ = std::make_shared<Exchange>(std::move(head), *this, owner_.loop);
    owner_.handler(exchange);
  }

  void parse_body() {
    parser_->eager(true);
    if (!parse_some()) return;
    const beast::flat_buffer piece = std::move(parser_->get().body());
    if (parser_->is_done()) phase_ = Phase::handling;
    const auto exchange = exchange_;
    exchange->receive({static_cast<const char*>(piece.data().data()), piece.size()}, parser_->is_done());
  }

  // `message` is ours, and needs no escaping.
  void turn_away(int status, const std::string& message) {
    if (const auto exchange = std::exchange(exchange_, nullptr)) exchange->close(false);
    Exchange({.keep_alive = false}, *this, owner_.loop)
        .reply(status, "application/json",
               fmt::format(R"({{"error":{{"message":"{}","type":"HttpError","param":null,"code":{}}}}})",
                           message, status));
  }

  void flush() {
    if (!sending_.empty()) return;
    if (!backlog_.empty()) {
      sending_ = std::move(backlog_.front());
      backlog_.pop_front();
      backlog_bytes_ -= sending_.size();
      sent_ = 0;
      return on_written(0);
    }
    if (phase_ != Phase::flushing) return;
    retiring_ ? linger() : expect_request();
    advance();
  }

  void on_written(size_t bytes) {
    sent_ += bytes;
    if (sent_ == sending_.size()) {
      std::string().swap(sending_);
      return flush();
    }
    write_deadline_ = Clock::now() + options_.client_timeout;
    const asio::const_buffer rest = asio::buffer(sending_) + sent_;
    const Completion done{shared_from_this(), &Connection::on_written};
    tls_ ? tls_->async_write_some(rest, done) : socket_.async_write_some(rest, done);
  }

  void linger() {
    if (parser_->is_done() && input_.empty()) return drop();
    phase_ = Phase::lingering;
    request_.reset();
    input_.clear();
    ErrorCode ignored;
    socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    renew_deadline();
  }

  const Owner owner_;
  const ServerOptions& options_;
  Tcp::socket socket_;
  std::optional<asio::ssl::stream<Tcp::socket&>> tls_;
  asio::steady_timer timer_;
  Room::Claim seat_;
  Share share_{std::string(1, '\0'), 1e-9};
  Clock::time_point began_;  // its request
  bool identified_ = false;
  bool surplus_ = false;  // it has no seat, and closes after one reply
  std::string peer_;
  std::shared_ptr<void> request_;
  bool from_loopback_ = false;
  bool retiring_ = false;
  Phase phase_ = Phase::head;
  std::shared_ptr<Exchange> exchange_;

  std::optional<beast::http::request_parser<beast::http::basic_dynamic_body<beast::flat_buffer>>> parser_;
  std::vector<char> landing_;  // of the read under way
  std::string input_;          // not yet parsed
  bool reading_ = false;
  size_t bytes_since_renewal_ = 0;
  Clock::time_point read_deadline_;

  std::string sending_;
  size_t sent_ = 0;
  std::deque<std::string> backlog_;
  size_t backlog_bytes_ = 0;
  Room::Claim unsent_;
  Clock::time_point write_deadline_;
};

}  // namespace troupe::http
