#pragma once
// Part of server.cpp: what takes a connection's place for a LocalRequest.

#include "cluster/http/transport/connection.h"

namespace troupe::http {

inline LocalReply local_refusal(int status, std::string_view message) {
  return {status, fmt::format(R"({{"error":"{}"}})", message), true};
}

class LocalConnection final : public OpenChannel, public std::enable_shared_from_this<LocalConnection> {
 public:
  struct Owner {
    std::shared_ptr<Loop> loop;
    std::shared_ptr<Room> seats;
    std::shared_ptr<Room> memory;
    std::shared_ptr<void> request;  // what a stopping server waits for
    std::function<void(OpenChannel&)> on_closed;
  };

  LocalConnection(LocalRequest request, Owner owner)
      : owner_(std::move(owner)), request_(std::move(request)), seat_(owner_.seats) {}

  void start(const Server::Handler& handler) {
    request_.head.http_1_1 = false;  // so that nothing frames a stream's pieces
    request_.head.content_length = request_.body.size();
    const auto exchange = exchange_ =
        std::make_shared<Exchange>(std::move(request_.head), *this, owner_.loop);
    handler(exchange);
  }

  void cut(const std::string& cause) override {
    if (const auto exchange = exchange_) exchange->cut(cause);
  }

  void drop() override {
    const auto exchange = std::exchange(exchange_, nullptr);
    if (!exchange) return;
    exchange->close(false);
    owner_.on_closed(*this);
  }

  void start_body() override {
    owner_.loop->post([self = shared_from_this()] {
      if (const auto exchange = self->exchange_)
        exchange->receive(std::exchange(self->request_.body, {}), true);
    });
  }

  void pause_body() override {}
  bool can_stay_open() const override { return false; }
  std::string_view reason_phrase(int) const override { return ""; }
  void send_head(std::string, bool whole) override { whole_ = whole; }

  bool take_seat(const Share& share) override {
    share_ = share;
    seat_.assign(share, from_any_thread([](LocalConnection& self) {
                   if (!self.exchange_) return self.request_.on_eviction();
                   self.cut("this tenant holds more than its share of the connections (limits.connections)");
                 }));
    return seat_.resize(1);
  }

  void send(std::string bytes) override { deliver(std::move(bytes), whole_); }

  void end_reply(bool) override {
    if (!whole_) deliver({}, true);
    // By the loop's next turn the exchange has closed itself.
    owner_.loop->post([self = shared_from_this()] { self->drop(); });
  }

 private:
  struct Receipt {
    explicit Receipt(std::shared_ptr<LocalConnection> from)
        : connection(std::move(from)), unsent(connection->owner_.memory) {}

    std::shared_ptr<LocalConnection> connection;
    Room::Claim unsent;
  };

  Task from_any_thread(void (*action)(LocalConnection&)) {
    return [action, weak = weak_from_this(), loop = owner_.loop] {
      loop->post([=] {
        if (const auto self = weak.lock()) action(*self);
      });
    };
  }

  void deliver(std::string text, bool last) {
    if (overran_) return;
    const auto receipt = std::make_shared<Receipt>(shared_from_this());
    receipt->unsent.assign(share_,
                           from_any_thread([](LocalConnection& self) { self.request_.on_eviction(); }));
    overran_ = !receipt->unsent.resize(text.size());
    if (!overran_) return request_.on_reply({exchange_->status(), std::move(text), last, receipt});
    request_.on_reply(local_refusal(429, "this front's memory for large replies is full; try again later"));
    owner_.loop->post([self = shared_from_this()] { self->drop(); });
  }

  const Owner owner_;
  LocalRequest request_;
  Room::Claim seat_;
  Share share_;
  std::shared_ptr<Exchange> exchange_;
  bool whole_ = false;
  bool overran_ = false;
};

}  // namespace troupe::http
