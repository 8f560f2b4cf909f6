#include "cluster/http/transport/server.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "cluster/http/transport/connection.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"

namespace troupe::http {
namespace {

constexpr size_t kMaxPemBytes = 1 << 20;

// An io_context and the threads that run it.
class TaskThreads {
 public:
  explicit TaskThreads(int count) : context_(count) {
    for (int i = 0; i < count; ++i) threads_.emplace_back([this] { run(); });
  }

  asio::io_context& context() { return context_; }

  void post(Task task) {
    const std::lock_guard lock(mutex_);
    if (!stopped_) asio::post(context_, std::move(task));
  }

  void post_behind(Task task) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    if (behind_.empty()) asio::post(context_, [] {});  // wakes the thread
    behind_.push_back(std::move(task));
  }

  // Returns when the work already begun is done.
  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopped_ = true;
    }
    work_.reset();
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
  }

 private:
  void run() {
    for (;;) {
      try {
        while (run_behind()) run_ready();
        if (context_.stopped()) return;
        context_.run_one();
      } catch (const std::exception& error) {
        spdlog::error("an HTTP handler failed: {}", error.what());
      }
    }
  }

  // Each of these two has the thread for a moment at most, so that neither starves the other.

  void run_ready() {
    for (const auto end = Clock::now() + kReadyTime; context_.poll_one() > 0 && Clock::now() < end;) {
    }
  }

  // Returns whether any is left.
  bool run_behind() {
    for (const auto end = Clock::now() + kBehindTime;;) {
      std::unique_lock lock(mutex_);
      if (behind_.empty() || Clock::now() > end) return !behind_.empty();
      const Task task = std::move(behind_.front());
      behind_.pop_front();
      lock.unlock();
      task();
    }
  }

  static constexpr auto kReadyTime = std::chrono::milliseconds(4);
  static constexpr auto kBehindTime = std::chrono::microseconds(500);

  asio::io_context context_;
  asio::executor_work_guard<asio::io_context::executor_type> work_{context_.get_executor()};
  std::mutex mutex_;
  bool stopped_ = false;
  std::deque<Task> behind_;
  std::vector<std::thread> threads_;
};

struct EventLoop final : Loop {
  void post(Task task) override { network.post(std::move(task)); }
  void post_behind(Task task) override { network.post_behind(std::move(task)); }
  void offload(Task task) override { helpers.post(std::move(task)); }

  void for_each_connection(void (Connection::*action)()) {
    post([this, action] {
      const auto all = connections;  // an action may remove its connection
      for (const auto& [address, connection] : all) (*connection.*action)();
    });
  }

  TaskThreads network{1};
  TaskThreads helpers{2};  // one may be busy with a huge request for seconds
  std::unordered_map<Connection*, std::shared_ptr<Connection>> connections;  // on `network` only
};

std::unique_ptr<asio::ssl::context> load_certificate(const ServerOptions& options) {
  if (options.certificate.empty()) return nullptr;
  auto tls = std::make_unique<asio::ssl::context>(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(tls->native_handle(), TLS1_2_VERSION);
  // Without this OpenSSL asks at the terminal for an encrypted key's password.
  tls->set_password_callback([](size_t, auto) { return std::string(); });
  ErrorCode error;
  tls->use_certificate_chain(asio::buffer(read_file(options.certificate, kMaxPemBytes)), error);
  if (error) refuse("{} is not a PEM certificate: {}", options.certificate.string(), error.message());
  tls->use_private_key(asio::buffer(read_file(options.private_key, kMaxPemBytes)), asio::ssl::context::pem,
                       error);
  if (error || SSL_CTX_check_private_key(tls->native_handle()) != 1) {
    refuse("{} is not the unencrypted PEM key of the certificate {}", options.private_key.string(),
           options.certificate.string());
  }
  return tls;
}

// The usual soft limit of 1,024 files is below the connection limit.
void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

class Server::State {
 public:
  explicit State(const ServerOptions& options) : options_(options), tls_(load_certificate(options)) {
    raise_file_limit();
    loops_.resize(std::clamp(std::thread::hardware_concurrency() / 2, 1U, 16U));
    for (auto& loop : loops_) loop = std::make_shared<EventLoop>();
    acceptor_.emplace(loops_[0]->network.context());
    pause_.emplace(loops_[0]->network.context());
  }

  ~State() { stop({}); }

  void listen() {
    try {
      const Tcp::endpoint wanted = *Tcp::resolver(acceptor_->get_executor())
                                        .resolve(options_.host, std::to_string(options_.port))
                                        .begin();
      acceptor_->open(wanted.protocol());
      fcntl(acceptor_->native_handle(), F_SETFD, FD_CLOEXEC);
      acceptor_->set_option(Tcp::acceptor::reuse_address(true));
      acceptor_->bind(wanted);
      acceptor_->listen();
      endpoint_ = acceptor_->local_endpoint();
    } catch (const boost::system::system_error& error) {
      const bool taken = error.code() == asio::error::address_in_use;
      fail(taken ? ErrorKind::conflict : ErrorKind::invalid, "can't serve HTTP on {}:{}: {}", options_.host,
           options_.port, taken ? "the port is already in use" : error.code().message());
    }
  }

  void start(Handler handler) {
    handler_ = std::move(handler);
    loops_[0]->post([this] { accept(); });
  }

  void stop(Clock::duration grace) {
    if (stopping_.exchange(true)) return;
    loops_[0]->post([this] {
      ErrorCode ignored;
      acceptor_->close(ignored);
      pause_->cancel();
    });
    for (const auto& loop : loops_) loop->for_each_connection(&Connection::retire);
    std::unique_lock lock(mutex_);
    all_closed_.wait_for(lock, grace, [this] { return open_ == 0; });
    lock.unlock();
    for (const auto& loop : loops_) loop->for_each_connection(&Connection::drop);
    for (const auto& loop : loops_) {
      loop->network.stop();
      loop->helpers.stop();
    }
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }
  int connections() const { return open_; }

 private:
  void accept() {
    if (stopping_) return;
    const auto& loop = loops_[accepted_++ % loops_.size()];
    const asio::any_io_executor executor = loop->network.context().get_executor();
    acceptor_->async_accept(executor, [this, loop](const ErrorCode& error, Tcp::socket socket) {
      if (stopping_) return;
      if (!error) {
        loop->post([this, loop, moved = std::make_shared<Tcp::socket>(std::move(socket))] {
          if (!stopping_) adopt(loop, std::move(*moved));
        });
        return accept();
      }
      // Most likely out of files: trying again at once would spin.
      spdlog::warn("can't accept an HTTP connection: {}", error.message());
      pause_->expires_after(std::chrono::milliseconds(250));
      pause_->async_wait([this](const ErrorCode&) { accept(); });
    });
  }

  void adopt(const std::shared_ptr<EventLoop>& loop, Tcp::socket socket) {
    const auto forget = [this, &connections = loop->connections](Connection& closed) {
      connections.erase(&closed);
      const std::lock_guard lock(mutex_);
      if (--open_ == 0) all_closed_.notify_all();
    };
    // A child process that inherited the socket would keep the connection open.
    fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    const bool surplus = ++open_ > options_.max_connections;
    const auto connection = std::make_shared<Connection>(
        std::move(socket), tls_.get(), Connection::Owner{options_, handler_, loop, forget}, surplus);
    loop->connections.emplace(connection.get(), connection);
    connection->start();
  }

  const ServerOptions options_;
  const std::unique_ptr<asio::ssl::context> tls_;
  Handler handler_;
  std::vector<std::shared_ptr<EventLoop>> loops_;
  std::optional<Tcp::acceptor> acceptor_;
  std::optional<asio::steady_timer> pause_;
  Tcp::endpoint endpoint_;
  size_t accepted_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> open_ = 0;
  std::mutex mutex_;
  std::condition_variable all_closed_;
};

Server::Server(const ServerOptions& options) : state_(std::make_unique<State>(options)) { state_->listen(); }
Server::~Server() = default;

void Server::start(Handler handler) { state_->start(std::move(handler)); }
void Server::stop(Clock::duration grace) { state_->stop(grace); }

uint16_t Server::port() const { return state_->endpoint().port(); }
bool Server::loopback_only() const { return is_loopback(state_->endpoint().address()); }
int Server::connections() const { return state_->connections(); }

}  // namespace troupe::http
