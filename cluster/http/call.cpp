#include "cluster/http/call.h"

#include <malloc.h>
#include <spdlog/spdlog.h>

#include <random>

#include "actors/tenancy/rights.h"
#include "runtime/common/error.h"

namespace troupe::http {
namespace {

constexpr char kOverShare[] = "this tenant holds more than its share of the front's memory; try again later";

constexpr size_t kMaxJsonOnLoop = 32 << 10;  // a few milliseconds' work
constexpr size_t kHugeCallBytes = 4 << 20;

constexpr auto kKeepAlivePeriod = std::chrono::seconds(5);

// The caller's own, so that a request can be followed across services, if it is safe to repeat.
std::string choose_request_id(std::string_view offered) {
  constexpr size_t kMaxLength = 128;
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) || std::string_view("-_.:").find(letter) != std::string_view::npos;
  };
  if (!offered.empty() && offered.size() <= kMaxLength && std::ranges::all_of(offered, plain)) {
    return std::string(offered);
  }
  thread_local std::mt19937_64 random = [] {
    std::random_device entropy;
    std::seed_seq seed{entropy(), entropy(), entropy(), entropy()};
    return std::mt19937_64(seed);
  }();
  return fmt::format("{:016x}{:016x}", random(), random());
}

// Spaces commit a reply to 200, after which LoRAX's client can't see a failure. Its two HTTP libraries pass
// over interim replies that they didn't ask for; some others, and some proxies, take those for errors.
bool skips_interim_replies(const RequestHead& head) {
  const std::string_view agent = head.header("user-agent");
  return head.http_1_1 && !through_proxy(head) && !head.headers.contains("via") &&
         (agent.starts_with("python-requests/") || agent.find(" aiohttp/") != std::string_view::npos);
}

}  // namespace

Call::Call(std::shared_ptr<Exchange> exchange, ErrorFormat error_format, std::shared_ptr<Room> memory,
           std::shared_ptr<Room> uploads)
    : error_format(error_format),
      exchange_(std::move(exchange)),
      id_(choose_request_id(exchange_->head().header("x-request-id"))),
      memory_(std::move(memory)),
      upload_(std::move(uploads)) {
  exchange_->add_header("X-Request-Id", id_);
  exchange_->add_header("X-Content-Type-Options", "nosniff");
}

Call::~Call() {
  work.reset();  // which adds to the log
  if (!replied_ && cluster_) cluster_->abandon();
  const int status = replied_ ? exchange_->status() : kClientLeftStatus;
  if (traffic) {
    traffic->tenant = tenant->name;
    traffic->status = failure_status_ != 0 ? failure_status_ : status;
    traffic->at = Clock::now();
    traffic->seconds = std::chrono::duration<double>(traffic->at - began_).count();
    services->traffic.add(std::move(*traffic));
  }
  if (services)
    services->metrics.count_reply(log.value("route", "unknown"), status, tenant ? tenant->name : "");
  write_log(status);
  if (held() + upload_.amount() < kHugeCallBytes) return;
  // malloc would keep a huge call's memory for good. By the loop's next turn the call has freed it.
  exchange_->loop()->post([loop = exchange_->loop()] { loop->offload({}, 0, [] { malloc_trim(0); }); });
}

void Call::act_for(TenantPointer caller) {
  tenant = std::move(caller);
  if (!tenant->name.empty()) log["tenant"] = tenant->name;
  cluster_ = services->cluster.on_behalf_of({.tenant = tenant->name,
                                             .weight = static_cast<float>(tenant->weight),
                                             .rights = rights_of(*tenant),
                                             .user = "a caller with no key",
                                             .via = "HTTP from " + exchange_->head().peer});
  const auto on_loss = [weak = weak_from_this(), inbox = inbox(), unwanted = unwanted_] {
    *unwanted = true;
    inbox->post([weak] {
      if (const auto call = weak.lock()) call->run([] { throw Problem(429, kOverShare); });
    });
  };
  memory_.assign(share(), on_loss);
  upload_.assign(share(), on_loss);
}

void Call::commit() {
  memory_.assign(share(), nullptr);
  upload_.assign(share(), nullptr);
  if (*unwanted_) throw Problem(429, kOverShare);
}

void Call::require_name(std::string_view name, const std::string& field) const {
  if (name.size() > kMaxNameBytes) throw Problem(400, fmt::format("{} is too long for a name", field), field);
  if (std::ranges::count(options->other_names, name))
    throw Problem(400, fmt::format("'{}' is a name of the base model", excerpt(name)), field);
  if (is_base(name) || any_pattern_admits(tenant->adapters, name)) return;
  throw Problem(403, fmt::format("this API key may not use the adapter '{}'", excerpt(name)), field);
}

void Call::require_use(std::string_view model, const std::string& field) const {
  const std::optional<PinnedVersion> pin = model.size() > kMaxNameBytes ? std::nullopt : split_version(model);
  if (!pin || !any_pattern_admits(tenant->adapters, pin->name)) require_name(model, field);
}

void Call::spend_request() {
  if (const auto seconds =
          services->requests.try_take(tenant->name, tenant->requests_per_minute, 1, Clock::now()))
    refuse_for_rate(tenant->requests_per_minute, "requests", *seconds);
}

void Call::spend_tokens_if_any_left(int64_t tokens) {
  if (const auto seconds = services->tokens.try_take(tenant->name, tenant->tokens_per_minute,
                                                     static_cast<double>(tokens), Clock::now()))
    refuse_for_rate(tenant->tokens_per_minute, "tokens", *seconds);
}

void Call::spend_tokens(int64_t tokens) const {
  if (tenant->tokens_per_minute > 0)
    services->tokens.take(tenant->name, tenant->tokens_per_minute, static_cast<double>(tokens), Clock::now());
}

void Call::refuse_for_rate(double per_minute, const char* unit, int seconds) {
  exchange_->add_header("Retry-After", std::to_string(seconds));
  throw Problem(429, fmt::format("this API key is limited to {} {} a minute; try again in {} s", per_minute,
                                 unit, seconds));
}

void Call::hold(size_t bytes) {
  if (memory_.resize(memory_.amount() + bytes)) return;
  throw Problem(429, "this front's memory for large requests and replies is full; try again later");
}

void Call::hold_upload(size_t bytes) {
  if (!upload_.resize(upload_.amount() + bytes))
    throw Problem(429, "other uploads are using the room for them; try again later");
}

void Call::reply_text(std::string_view content_type, std::string text) {
  to_client([this, content_type, text = std::move(text)]() mutable {
    exchange_->reply(200, content_type, std::move(text));
  });
}

void Call::reply_dumped(std::string json, int status) {
  to_client([this, json = std::move(json), status]() mutable {
    if (exchange_->status() == 0) return exchange_->reply(status, kJsonType, std::move(json));
    events_ ? send_event(json, error_event) : exchange_->write(std::move(json));
    exchange_->end();
  });
}

void Call::begin_events() {
  to_client([this] { open_event_stream(); });
}

void Call::send_event(std::string_view data, std::string_view name) {
  std::string event =
      name.empty() ? fmt::format("data: {}\n\n", data) : fmt::format("event: {}\ndata: {}\n\n", name, data);
  to_client([this, event = std::move(event)]() mutable {
    open_event_stream();
    exchange_->write(std::move(event));
  });
}

void Call::end_events() {
  to_client([this] { exchange_->end(); });
}

void Call::keep_alive(bool with_events) {
  const Task pad = [this, with_events] {
    if (!with_events && skips_interim_replies(exchange_->head())) return exchange_->send_interim();
    if (exchange_->status() == 0) with_events ? open_event_stream() : exchange_->begin(kJsonType);
    exchange_->write(with_events ? ": keep-alive\n\n" : " ");
  };
  to_client([this, pad] { exchange_->on_silence(kKeepAlivePeriod, pad); });
}

void Call::fail(const Problem& problem) {
  const ErrorReply error = error_format(problem);
  failure_status_ = problem.status;
  // Messages may quote a prompt, so only those about the server's own trouble are logged.
  log["error"] = problem.status >= 500 ? problem.what() : "refused";
  if (!problem.field.empty()) log["field"] = problem.field;
  if (problem.status == 401) exchange_->add_header("WWW-Authenticate", "Bearer");
  reply(error.body, error.status);
}

void Call::cut(const Problem& problem) {
  if (!off_loop_) return run([&] { fail(problem); });
  on_loop<Problem>([this](Problem& late) { fail(late); })(problem);
}

void Call::run(const Task& work) {
  if (exchange_->closed()) return;
  const auto self = shared_from_this();
  try {
    work();
  } catch (const Problem& problem) {
    fail(problem);
  } catch (const client::Error& error) {
    fail(Problem(error.failure()));
  } catch (const Error& error) {
    fail(Problem({static_cast<client::FailureKind>(error.kind()), error.what(), error.field()}));
  } catch (const std::exception& error) {
    fail(Problem(500, error.what()));
  }
}

void Call::run_sized(size_t bytes, Task work) {
  if (bytes <= kMaxJsonOnLoop || off_loop_) return work();
  off_loop_ = true;
  inbox()->pause();
  exchange_->loop()->offload(share(), bytes, [self = shared_from_this(), work = std::move(work)]() mutable {
    try {
      const Task task = std::exchange(work, nullptr);  // what it holds is freed here too
      if (!*self->unwanted_) task();
    } catch (const std::exception&) {
      self->deferred_.emplace_back([error = std::current_exception()] { std::rethrow_exception(error); });
    }
    const auto loop = self->exchange_->loop();
    loop->post([self = std::move(self)] { self->return_to_loop(); });
  });
}

void Call::run_between_pieces(size_t bytes, Task work) {
  exchange_->pause_body();
  run_sized(bytes, [this, work = std::move(work)] {
    work();
    to_client([exchange = exchange_] { exchange->loop()->post([exchange] { exchange->resume_body(); }); });
  });
}

std::shared_ptr<Inbox> Call::inbox() {
  constexpr size_t kMaxUnhandledUpdates = 32768;
  if (inbox_) return inbox_;
  const auto give_up = [weak = weak_from_this()] {
    if (const auto call = weak.lock())
      call->fail({503, "the front can't write this reply as fast as it is generated"});
  };
  return inbox_ = std::make_shared<Inbox>(exchange_->loop(), kMaxUnhandledUpdates, give_up);
}

void Call::return_to_loop() {
  off_loop_ = false;
  for (const Task& task : std::exchange(deferred_, {})) run(task);
  inbox_->resume();
}

void Call::open_event_stream() {
  if (std::exchange(events_, true)) return;
  exchange_->add_header("Cache-Control", "no-cache");
  exchange_->begin("text/event-stream; charset=utf-8");
}

void Call::write_log(int status) const {
  const std::string& method = exchange_->head().method;
  // Probes and scrapes come many times a second.
  const bool routine = method == "GET" && (status < 400 || status == 503);
  const auto level = routine ? spdlog::level::debug : spdlog::level::info;
  if (!spdlog::should_log(level)) return;
  Json line = {{"event", "request"},
               {"request_id", id_},
               {"method", excerpt(method)},
               {"status", status},
               {"duration_ms", (Clock::now() - began_) / std::chrono::milliseconds(1)}};
  line.update(log);
  spdlog::log(level, "{}", dump(line));
}

}  // namespace troupe::http
