#include "cluster/grpc/server.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include <deque>
#include <mutex>

#include "cluster/grpc/methods.h"
#include "cluster/host/network.h"
#include "cluster/http/problem.h"
#include "cluster/http/transport/server.h"
#include "runtime/common/error.h"

namespace troupe::rpc {
namespace {

constexpr size_t kMaxOpenRequests = 1024;  // of one stream, whose later messages wait unread
constexpr size_t kMaxUnsentBytes = 32 << 20;
constexpr int kMaxCallsOfConnection = 1024;

grpc::StatusCode code_of(int status) {
  static const std::map<int, grpc::StatusCode> codes = {
      {400, grpc::INVALID_ARGUMENT},   {401, grpc::UNAUTHENTICATED}, {403, grpc::PERMISSION_DENIED},
      {404, grpc::NOT_FOUND},          {409, grpc::ALREADY_EXISTS},  {413, grpc::RESOURCE_EXHAUSTED},
      {429, grpc::RESOURCE_EXHAUSTED}, {503, grpc::UNAVAILABLE}};
  return codes.contains(status) ? codes.at(status) : grpc::INTERNAL;
}

// One call. A method that doesn't stream is a stream of one message each way.
class Call final : public grpc::ServerGenericBidiReactor, public std::enable_shared_from_this<Call> {
 public:
  Call(grpc::GenericCallbackServerContext& context, const Method& method, http::Front& front)
      : context_(context), method_(method), front_(front) {
    head_.peer = context.peer();
    for (const char* name : {"authorization", "x-api-key", "x-request-id", "triton_grpc_error"}) {
      const auto found = context.client_metadata().find(name);
      if (found != context.client_metadata().end())
        head_.headers[name].assign(found->second.data(), found->second.size());
    }
  }

  Call* begin() {
    const std::lock_guard lock(mutex_);
    self_ = shared_from_this();
    advance();
    return this;
  }

  void OnReadDone(bool ok) override {
    if (ok) ask(take_incoming());
    const std::lock_guard lock(mutex_);
    reading_ = false;
    all_read_ = !ok || !method_.streams;
    advance();
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    sending_.reset();
    if (!ok) give_up();
    advance();
  }

  void OnCancel() override {
    const std::lock_guard lock(mutex_);
    give_up();
    advance();
  }

  void OnDone() override {
    std::shared_ptr<Call> last;  // outlives the lock
    const std::lock_guard lock(mutex_);
    last.swap(self_);
  }

 private:
  struct Unsent {
    grpc::ByteBuffer message;
    std::shared_ptr<void> receipt;
  };

  grpc::ByteBuffer take_incoming() {
    grpc::ByteBuffer message;
    const std::lock_guard lock(mutex_);
    message.Swap(&incoming_);
    return message;
  }

  void ask(const grpc::ByteBuffer& message) {
    const auto question = std::make_shared<Question>();
    try {
      grpc::Slice bytes;
      if (!message.DumpToSingleSlice(&bytes).ok()) throw http::Problem(400, "the message can't be read");
      method_.read({bytes.begin(), bytes.end()}, *question);
    } catch (const http::Problem& problem) {
      const std::lock_guard lock(mutex_);
      return report(*question, problem, nullptr);
    }
    http::LocalRequest request{head_, std::move(question->body)};
    request.head.method = request.body.empty() ? "GET" : "POST";
    request.head.target = question->target;
    request.on_reply = [weak = weak_from_this(), question](const http::LocalReply& reply) {
      if (const auto call = weak.lock()) call->pass_on(*question, reply);
    };
    request.on_eviction = [weak = weak_from_this()] {
      if (const auto call = weak.lock()) call->evict();
    };
    const std::lock_guard lock(mutex_);
    if (ending_) return;
    open_[question.get()] = nullptr;
    http::Task cancel = front_.submit(std::move(request));
    // A front that has stopped replies within the call above.
    if (const auto open = open_.find(question.get()); open != open_.end()) open->second = std::move(cancel);
  }

  void pass_on(const Question& question, const http::LocalReply& reply) {
    std::optional<std::string> message;
    std::optional<http::Problem> failure;
    try {
      if (!reply.text.empty() || !method_.streams) message = question.answer(reply.status, reply.text);
    } catch (const http::Problem& problem) {
      failure = problem;
    } catch (const std::exception& error) {
      failure.emplace(500, error.what());
    }
    const std::lock_guard lock(mutex_);
    if (reply.last) open_.erase(&question);
    if (message) send(*message, reply.receipt);
    if (failure) report(question, *failure, reply.receipt);
    advance();
  }

  // A stream goes on after a failure, unless its key is bad or it has asked for the opposite.
  void report(const Question& question, const http::Problem& problem, std::shared_ptr<void> receipt) {
    if (method_.streams && problem.status != 401 && head_.header("triton_grpc_error") != "true")
      return send(error_in_stream(question.id, problem.what()), std::move(receipt));
    end({code_of(problem.status), problem.what()});
  }

  void send(const std::string& message, std::shared_ptr<void> receipt) {
    if (ending_) return;
    if (unsent_bytes_ > kMaxUnsentBytes) return evict();
    const grpc::Slice bytes(message);
    unsent_.push_back({grpc::ByteBuffer(&bytes, 1), std::move(receipt)});
    unsent_bytes_ += message.size();
  }

  // What is queued is still sent.
  void end(grpc::Status status) {
    if (!ending_) ending_ = std::move(status);
    for (const auto& [question, cancel] : std::exchange(open_, {})) {
      if (cancel) cancel();
    }
  }

  void give_up() {
    end(grpc::Status::CANCELLED);
    unsent_.clear();
  }

  // For a client that doesn't read, and so can't be told.
  void evict() {
    const std::lock_guard lock(mutex_);
    give_up();
    if (!finished_) context_.TryCancel();
  }

  void advance() {
    if (finished_) return;
    if (!sending_ && !unsent_.empty()) {
      sending_ = std::move(unsent_.front());
      unsent_.pop_front();
      unsent_bytes_ -= sending_->message.Length();
      StartWrite(&sending_->message);
    }
    if (ending_ || (all_read_ && open_.empty())) {
      finished_ = !sending_;
      if (finished_) Finish(ending_.value_or(grpc::Status::OK));
    } else if (!reading_ && !all_read_ && open_.size() + unsent_.size() < kMaxOpenRequests) {
      reading_ = true;
      StartRead(&incoming_);
    }
  }

  grpc::GenericCallbackServerContext& context_;  // until it has finished
  const Method& method_;
  http::Front& front_;
  http::RequestHead head_;

  // Each of gRPC's calls takes it before it touches a member, which also shows ThreadSanitizer their order.
  std::recursive_mutex mutex_;
  std::shared_ptr<Call> self_;  // for as long as gRPC uses it
  grpc::ByteBuffer incoming_;
  std::map<const Question*, http::Task> open_;  // each with what cancels it
  std::optional<Unsent> sending_;
  std::deque<Unsent> unsent_;
  size_t unsent_bytes_ = 0;
  std::optional<grpc::Status> ending_;
  bool reading_ = false;
  bool all_read_ = false;
  bool finished_ = false;
};

std::shared_ptr<grpc::ServerCredentials> credentials_of(const http::Options& options) {
  if (options.certificate.empty()) return grpc::InsecureServerCredentials();
  namespace tls = grpc::experimental;
  tls::TlsServerCredentialsOptions settings(std::make_shared<tls::FileWatcherCertificateProvider>(
      options.private_key, options.certificate, /*refresh_interval_sec=*/1));
  settings.watch_identity_key_cert_pairs();
  return tls::TlsServerCredentials(settings);
}

}  // namespace

class Server::State final : public grpc::CallbackGenericService {
 public:
  explicit State(http::Front& front) : front_(front) {}

  grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext* context) override {
    const Method* method = find_method(context->method());
    if (!method) return CallbackGenericService::CreateReactor(context);  // which answers UNIMPLEMENTED
    return std::make_shared<Call>(*context, *method, front_)->begin();
  }

  std::unique_ptr<grpc::Server> server;

 private:
  http::Front& front_;
};

Server::Server(const Address& address, const http::Options& options, http::Front& front)
    : state_(std::make_unique<State>(front)) {
  listen_on(address);  // says why it can't, which gRPC only logs
  if (options.tenants.empty() && !is_loopback(address.host))
    spdlog::warn("gRPC at {} is open to the network with no API key, unless tenants are stored",
                 address.text());
  gpr_set_log_function([](gpr_log_func_args* line) { spdlog::debug("gRPC: {}", line->message); });
  const auto at_most_int = [](size_t number) {
    return static_cast<int>(std::min<size_t>(number, INT32_MAX));
  };
  const int timeout = at_most_int(std::chrono::milliseconds(options.limits.client_timeout).count());

  grpc::ServerBuilder builder;
  builder.AddListeningPort(address.text(), credentials_of(options));
  builder.RegisterCallbackGenericService(state_.get());
  builder.SetMaxReceiveMessageSize(at_most_int(options.limits.body_bytes));
  builder.SetResourceQuota(
      grpc::ResourceQuota().Resize(std::max(http::kUsualMemoryLimit / 2, 4 * options.limits.body_bytes)));
  // gRPC would unpack a message before it looks at its size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsOfConnection);
  builder.AddChannelArgument(GRPC_ARG_MAX_METADATA_SIZE, static_cast<int>(http::kMaxHeadBytes));
  for (const char* limit : {GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, GRPC_ARG_MAX_CONNECTION_IDLE_MS,
                            GRPC_ARG_KEEPALIVE_TIME_MS, GRPC_ARG_KEEPALIVE_TIMEOUT_MS}) {
    builder.AddChannelArgument(limit, timeout);
  }
  state_->server = builder.BuildAndStart();
  if (!state_->server) fail(ErrorKind::unavailable, "cannot listen on {}", address.text());
}

Server::~Server() {
  constexpr auto kTimeForStatuses = std::chrono::milliseconds(200);
  state_->server->Shutdown(std::chrono::system_clock::now() + kTimeForStatuses);
}

}  // namespace troupe::rpc
