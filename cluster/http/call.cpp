#include "cluster/http/call.h"

#include <spdlog/spdlog.h>

#include <random>

#include "runtime/common/error.h"

namespace troupe::http {
namespace {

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

}  // namespace

Call::Call(std::shared_ptr<Exchange> exchange, ErrorFormat error_format)
    : error_format(error_format),
      exchange_(std::move(exchange)),
      id_(choose_request_id(exchange_->head().header("x-request-id"))) {
  exchange_->add_header("X-Request-Id", id_);
  exchange_->add_header("X-Content-Type-Options", "nosniff");
}

void Call::require_use(std::string_view model, const std::string& field) const {
  constexpr size_t kMaxNameBytes = 4096;
  if (model.size() > kMaxNameBytes)
    throw Problem(400, fmt::format("{} is too long for a name", field), field);
  if (may_use(model)) return;
  throw Problem(403, fmt::format("this API key may not use the adapter '{}'", excerpt(model)), field);
}

void Call::reply(const Json& body, int status) {
  if (exchange_->status() == 0) return exchange_->reply(status, kJsonType, dump(body));
  events_ ? send_event(dump(body)) : exchange_->write(dump(body));
  exchange_->end();
}

void Call::begin_events() {
  if (std::exchange(events_, true)) return;
  exchange_->add_header("Cache-Control", "no-cache");
  exchange_->begin("text/event-stream; charset=utf-8");
}

void Call::send_event(std::string_view data) {
  begin_events();
  exchange_->write(fmt::format("data: {}\n\n", data));
}

void Call::fail(const Problem& problem) {
  const ErrorReply error = error_format(problem);
  // Messages may quote a prompt, so only those about the server's own trouble are logged.
  log["error"] = problem.status >= 500 ? problem.what() : "refused";
  if (!problem.field.empty()) log["field"] = problem.field;
  if (problem.status == 401) exchange_->add_header("WWW-Authenticate", "Bearer");
  reply(error.body, error.status);
}

std::shared_ptr<Inbox> Call::inbox() {
  constexpr size_t kMaxUnhandledUpdates = 32768;
  if (inbox_) return inbox_;
  return inbox_ = std::make_shared<Inbox>(exchange_->loop(), kMaxUnhandledUpdates, [weak = weak_from_this()] {
           if (const auto call = weak.lock())
             call->fail({503, "the front can't write this reply as fast as it is generated"});
         });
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

}  // namespace troupe::http
