#include "cluster/http/transport/exchange.h"

#include <fmt/core.h>

#include <utility>

namespace troupe::http {

std::string_view RequestHead::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

Exchange::Exchange(RequestHead head, Channel& channel, std::shared_ptr<Loop> loop)
    : head_(std::move(head)), channel_(&channel), loop_(std::move(loop)) {}

void Exchange::read_body(std::function<void(std::string_view)> on_piece, Task on_end) {
  if (closed()) return;
  callbacks_.on_piece = std::move(on_piece);
  callbacks_.on_end = std::move(on_end);
  if (head_.header("expect") == "100-continue") send_interim();
  channel_->start_body();
}

void Exchange::pause_body() {
  body_paused_ = true;
  if (!closed()) channel_->pause_body();
}

void Exchange::resume_body() {
  body_paused_ = false;
  if (body_ended_) return receive({}, true);
  if (!closed()) channel_->start_body();
}

void Exchange::add_header(std::string_view name, std::string_view value) {
  headers_ += fmt::format("{}: {}\r\n", name, value);
}

void Exchange::send_interim() {
  if (closed() || status_ != 0) return;
  last_write_ = Clock::now();
  channel_->send("HTTP/1.1 100 Continue\r\n\r\n");
}

void Exchange::reply(int status, std::string_view content_type, std::string body) {
  if (closed()) return;
  send_head(status, content_type, body.size());
  if (head_.method != "HEAD") channel_->send(std::move(body));
  finish();
}

void Exchange::begin(std::string_view content_type) {
  if (closed()) return;
  add_header("X-Accel-Buffering", "no");  // or nginx holds the pieces back
  send_head(200, content_type, std::nullopt);
}

void Exchange::write(std::string piece) {
  if (closed() || piece.empty() || head_.method == "HEAD") return;
  last_write_ = Clock::now();
  // Copying a short piece costs less than sending it in three.
  if (head_.http_1_1 && piece.size() < 4096)
    return channel_->send(fmt::format("{:x}\r\n{}\r\n", piece.size(), piece));
  if (head_.http_1_1) channel_->send(fmt::format("{:x}\r\n", piece.size()));
  channel_->send(std::move(piece));
  if (head_.http_1_1) channel_->send("\r\n");
}

void Exchange::end() {
  if (closed()) return;
  if (head_.http_1_1 && head_.method != "HEAD") channel_->send("0\r\n\r\n");
  finish();
}

void Exchange::on_silence(Clock::duration period, Task task) {
  if (closed()) return;
  last_write_ = Clock::now();
  silence_period_ = period;
  callbacks_.on_silence = std::move(task);
}

void Exchange::on_close(std::function<void(bool)> task) {
  if (!closed()) callbacks_.on_close = std::move(task);
}

void Exchange::on_cut(std::function<void(const std::string&)> task) {
  if (!closed()) callbacks_.on_cut = std::move(task);
}

// These three call copies, because a callback may close the exchange and so destroy itself.

void Exchange::receive(std::string_view piece, bool last) {
  if (const auto on_piece = callbacks_.on_piece; on_piece && !piece.empty()) on_piece(piece);
  body_ended_ = last;
  if (!last || body_paused_) return;
  callbacks_.on_piece = nullptr;
  if (const Task on_end = std::exchange(callbacks_.on_end, nullptr)) on_end();
}

void Exchange::tick(Clock::time_point now) {
  if (now - last_write_ < silence_period_) return;
  if (const Task on_silence = callbacks_.on_silence) on_silence();
}

void Exchange::cut(const std::string& cause) {
  if (const auto on_cut = callbacks_.on_cut) on_cut(cause);
}

void Exchange::close(bool replied) {
  channel_ = nullptr;
  const Callbacks callbacks = std::exchange(callbacks_, {});
  if (callbacks.on_close) callbacks.on_close(replied);
}

void Exchange::send_head(int status, std::string_view content_type, std::optional<size_t> length) {
  status_ = status;
  // HTTP/1.0 has no chunks: there, the end of the connection ends a body of unknown length.
  stay_open_ = head_.keep_alive && channel_->can_stay_open() && (length || head_.http_1_1);
  add_header("Content-Type", content_type);
  if (length) add_header("Content-Length", std::to_string(*length));
  if (!length && head_.http_1_1) add_header("Transfer-Encoding", "chunked");
  add_header("Connection", stay_open_ ? "keep-alive" : "close");
  channel_->send_head(
      fmt::format("HTTP/1.1 {} {}\r\n{}\r\n", status, channel_->reason_phrase(status), headers_),
      length.has_value());
}

void Exchange::finish() {
  channel_->end_reply(stay_open_);
  close(true);
}

}  // namespace troupe::http
