#pragma once

// One request and its reply, with no trace of sockets.

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/policy/share.h"

namespace troupe::http {

using Clock = std::chrono::steady_clock;
using Task = std::function<void()>;

struct RequestHead {
  std::string method;
  std::string target;                                       // path and query, still percent-encoded
  std::map<std::string, std::string, std::less<>> headers;  // names in lower case
  std::optional<uint64_t> content_length;
  bool from_loopback = false;
  bool http_1_1 = true;
  bool keep_alive = true;
  std::string peer;      // its address
  bool trusted = false;  // it needs no key; never so for one from a socket

  // Empty if absent.
  std::string_view header(std::string_view name) const;
};

// The thread that serves a connection. Any thread may call it. Once the server has stopped it drops tasks.
class Loop {
 public:
  virtual ~Loop() = default;
  virtual void post(Task task) = 0;
  // For a stream's tasks, which give way to all else that is ready, such as a new request.
  virtual void post_behind(Task task) { post(std::move(task)); }
  // Runs `task` on another thread, so that the loop's other connections don't wait for it. Tenants take
  // turns, by the bytes that their tasks handle.
  virtual void offload(const Share& share, size_t bytes, Task task) = 0;
};

// What an exchange needs of its connection.
class Channel {
 public:
  virtual ~Channel() = default;
  virtual void start_body() = 0;
  // Until start_body() is called again.
  virtual void pause_body() = 0;
  virtual bool take_seat(const Share& share) = 0;
  virtual bool can_stay_open() const = 0;
  virtual std::string_view reason_phrase(int status) const = 0;
  virtual void send(std::string bytes) = 0;
  // The status line and the headers. If `whole`, the body follows in one piece.
  virtual void send_head(std::string head, bool /*whole*/) { send(std::move(head)); }
  virtual void end_reply(bool stay_open) = 0;
};

// Use it only on its loop. Once it is closed, by a whole reply or a lost client, its methods do nothing.
class Exchange {
 public:
  Exchange(RequestHead head, Channel& channel, std::shared_ptr<Loop> loop);

  const RequestHead& head() const { return head_; }
  const std::shared_ptr<Loop>& loop() const { return loop_; }
  // Zero until the reply has begun.
  int status() const { return status_; }
  bool closed() const { return channel_ == nullptr; }

  // Counts the connection as this tenant's. False if it is one too many, and no other gives way.
  bool take_seat(const Share& share) { return channel_ != nullptr && channel_->take_seat(share); }

  // The body stays unread until this call, so a refusal costs no upload.
  void read_body(std::function<void(std::string_view)> on_piece, Task on_end);
  // Between these two neither callback is called.
  void pause_body();
  void resume_body();

  void add_header(std::string_view name, std::string_view value);
  // A 100 Continue, which leaves the status open.
  void send_interim();
  void reply(int status, std::string_view content_type, std::string body);
  // A 200 whose body follows in pieces.
  void begin(std::string_view content_type);
  void write(std::string piece);
  void end();

  // Called each time that nothing has been written for `period`, or up to a second more.
  void on_silence(Clock::duration period, Task task);
  // Called once. Whatever the callbacks hold is released then.
  void on_close(std::function<void(bool replied)> task);

  // Called if the server can't wait for the reply, which is to end at once and give the cause.
  void on_cut(std::function<void(const std::string& cause)> task);

  // For the connection.
  void receive(std::string_view piece, bool last);
  void tick(Clock::time_point now);
  void cut(const std::string& cause);
  void close(bool replied);

 private:
  void send_head(int status, std::string_view content_type, std::optional<size_t> length);
  void finish();

  RequestHead head_;
  Channel* channel_;
  std::shared_ptr<Loop> loop_;
  std::string headers_;
  int status_ = 0;
  bool stay_open_ = false;
  bool body_paused_ = false;
  bool body_ended_ = false;
  Clock::time_point last_write_ = Clock::now();
  Clock::duration silence_period_{};
  struct Callbacks {
    std::function<void(std::string_view)> on_piece;
    Task on_end;
    Task on_silence;
    std::function<void(bool)> on_close;
    std::function<void(const std::string&)> on_cut;
  } callbacks_;
};

}  // namespace troupe::http
