#pragma once

// What a route's handler works with.

#include "cluster/http/encodings.h"
#include "cluster/http/fields.h"
#include "cluster/http/gate.h"
#include "cluster/http/inbox.h"

#include "cluster/http/problem.h"
#include "cluster/http/services.h"
#include "cluster/http/transport/room.h"

namespace troupe::http {

inline constexpr std::string_view kJsonType = "application/json";
inline constexpr size_t kMaxNameBytes = 4096;  // of a model or a source

struct ErrorReply {
  int status;
  Json body;
};
using ErrorFormat = ErrorReply (*)(const Problem&);

// One request to a route. It lives until its reply is whole or its client has left, and is then logged. Its
// tasks run one at a time, on its connection's loop unless run_sized() finds them too long for that.
class Call : public std::enable_shared_from_this<Call> {
 public:
  Call(std::shared_ptr<Exchange> exchange, ErrorFormat error_format, std::shared_ptr<Room> memory,
       std::shared_ptr<Room> uploads);
  ~Call();

  // Not for work given to run_sized(), which a POST's handler is.
  // Work that has yet to begin is dropped.
  void close(bool replied) {
    replied_ = replied;
    *unwanted_ = true;
  }
  // For a change that is on its way: from here on it is not refused for the memory that it holds.
  void commit();

  Exchange& exchange() const { return *exchange_; }
  // On behalf of the caller.
  const client::Client& cluster() const { return *cluster_; }
  const std::string& id() const { return id_; }
  Clock::time_point began() const { return began_; }

  bool is_base(std::string_view model) const { return model.empty() || model == services->base; }
  void act_for(TenantPointer caller);
  Share share() const { return {tenant->name, tenant->weight}; }
  // Both throw a Problem. A model may also be the base, or a version of a name that the caller may use.
  void require_name(std::string_view name, const std::string& field) const;
  void require_use(std::string_view model, const std::string& field) const;

  // Against the tenant's rate limits. The first two throw a Problem if it has none left.
  void spend_request();
  void spend_tokens_if_any_left(int64_t tokens);
  void spend_tokens(int64_t tokens) const;

  // Counts more bytes against the front's memory until the call ends, or throws a Problem.
  void hold(size_t bytes);
  void hold_upload(size_t bytes);
  size_t held() const { return memory_.amount(); }

  // In a header of the reply, which must not have begun.
  void warn(std::string warning) { add_header("X-Troupe-Warning", std::move(warning)); }
  void add_header(std::string_view name, std::string value) {
    to_client([this, name, value = std::move(value)] { exchange_->add_header(name, value); });
  }
  void reply(const Json& body, int status = 200) { reply_dumped(dump(body), status); }
  void reply_dumped(std::string json, int status = 200);
  void reply_text(std::string_view content_type, std::string text);
  // A stream of server-sent events.
  void begin_events();
  void send_event(std::string_view data, std::string_view name = {});
  void end_events();
  // For an answer that is well under way: new requests go before its later tokens.
  void give_way() { inbox()->give_way(); }
  // From now on a waiting client gets comments in a stream of events, or else interim replies or spaces.
  void keep_alive(bool with_events);
  // In the route's dialect. If the reply has begun, this is its last piece.
  void fail(const Problem& problem);
  // The same from outside the call's tasks, as soon as none of them runs.
  void cut(const Problem& problem);

  // Does nothing if the call is over. What `work` throws fails the call.
  void run(const Task& work);
  // Runs `work`, which reads or writes about `bytes` of JSON, as the last act of a task. If that would hold
  // up other connections it runs on another thread, and this call's later tasks wait for it.
  void run_sized(size_t bytes, Task work);

  // Runs `work` in that way, and reads no more of the body until it is done.
  void run_between_pieces(size_t bytes, Task work);

  // Wraps `handle` for another thread to call. It then runs like run(), so it may refer to this call.
  template <class T>
  std::function<void(T)> on_loop(std::function<void(T&)> handle) {
    const auto shared = std::make_shared<const std::function<void(T&)>>(std::move(handle));
    return [weak = weak_from_this(), inbox = inbox(), shared](T value) {
      inbox->post([weak, shared, value = std::move(value)]() mutable {
        if (const auto call = weak.lock()) call->run(std::bind_front(std::cref(*shared), std::ref(value)));
      });
    };
  }

  // A callback for the cluster: a failure fails the call, and a value goes to `handle`.
  template <class T>
  client::Callback<T> then(std::function<void(T&)> handle) {
    return on_loop<client::Result<T>>([handle = std::move(handle)](auto& result) { handle(result.value()); });
  }

  // Set before the handler runs.
  Services* services = nullptr;
  TenantPointer tenant;
  std::shared_ptr<const Options> options;
  ErrorFormat error_format;
  std::string_view error_event;  // its name in a stream, in a dialect that names its events
  Parameters path;
  std::vector<client::FileView> files;  // of a form

  Json log = Json::object();              // joins the request's line in the log; never a prompt or an answer
  std::shared_ptr<void> work;             // destroyed with the call
  std::optional<Traffic::Ended> traffic;  // of a metered call; counted when it ends

 private:
  std::shared_ptr<Inbox> inbox();
  template <class Write>
  void to_client(Write write) {
    if (!off_loop_) return write();
    deferred_.emplace_back(std::move(write));
  }
  [[noreturn]] void refuse_for_rate(double per_minute, const char* unit, int seconds);
  void return_to_loop();
  void open_event_stream();
  void write_log(int status) const;

  std::shared_ptr<Exchange> exchange_;
  std::shared_ptr<Inbox> inbox_;
  std::string id_;
  Clock::time_point began_ = Clock::now();
  std::optional<client::Client> cluster_;
  Room::Claim memory_;
  Room::Claim upload_;
  int failure_status_ = 0;
  bool events_ = false;
  bool replied_ = false;
  const std::shared_ptr<std::atomic<bool>> unwanted_ = std::make_shared<std::atomic<bool>>();
  bool off_loop_ = false;
  std::vector<Task> deferred_;  // until it is back on the loop
};

}  // namespace troupe::http
