#include "cluster/http/transport/server.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>

#include <mutex>
#include <thread>

#include "cluster/http/transport/event_loop.h"
#include "cluster/http/transport/local_connection.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"

namespace troupe::http {
namespace {

constexpr size_t kMaxPemBytes = 1 << 20;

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
  explicit State(const ServerOptions& options) : options_(options) {
    configure(options);
    raise_file_limit();
    loops_.resize(std::clamp(std::thread::hardware_concurrency() / 2, 1U, 16U));
    for (auto& loop : loops_) loop = std::make_shared<EventLoop>();
    acceptor_.emplace(loops_[0]->network.context());
    pause_.emplace(loops_[0]->network.context());
  }

  ~State() { stop({}); }

  void listen() {
    if (options_.host.empty()) return;
    try {
      const Tcp::endpoint wanted = *Tcp::resolver(acceptor_->get_executor())
                                        .resolve(options_.host, std::to_string(options_.port))
                                        .begin();
      acceptor_->open(wanted.protocol());
      fcntl(acceptor_->native_handle(), F_SETFD, FD_CLOEXEC);
      acceptor_->set_option(Tcp::acceptor::reuse_address(true));
      acceptor_->bind(wanted);
      acceptor_->listen();
      acceptor_->non_blocking(true);
      acceptor_->set_option(
          Tcp::acceptor::enable_connection_aborted(true));  // or Asio would wait for another
      endpoint_ = acceptor_->local_endpoint();
    } catch (const boost::system::system_error& error) {
      const bool taken = error.code() == asio::error::address_in_use;
      fail(taken ? ErrorKind::conflict : ErrorKind::invalid, "can't serve HTTP on {}:{}: {}", options_.host,
           options_.port, taken ? "the port is already in use" : error.code().message());
    }
  }

  void start(Handler handler) {
    handler_ = std::move(handler);
    if (acceptor_->is_open()) loops_[0]->post([this] { accept(); });
  }

  Task submit(LocalRequest request) {
    const std::shared_ptr<void> era = present_era();
    if (!era) {
      request.on_reply(local_refusal(503, "the server is stopping; try again"));
      return [] {};
    }
    const auto& loop = loops_[submitted_++ % loops_.size()];
    const auto connection = std::make_shared<LocalConnection>(
        std::move(request), LocalConnection::Owner{loop, seats_, options_.memory, era, forgetting(*loop)});
    loop->post([this, &open = loop->connections, connection] {
      if (stopping_) return;
      ++open_;
      open.emplace(connection.get(), connection);
      connection->start(handler_);
    });
    return [loop, weak = std::weak_ptr(connection)] {
      loop->post([weak] {
        if (const auto cancelled = weak.lock()) cancelled->drop();
      });
    };
  }

  void configure(const ServerOptions& options) {
    auto settings =
        std::make_shared<const ConnectionSettings>(ConnectionSettings{options, load_certificate(options)});
    seats_->set_limit(options.max_connections);
    const std::lock_guard lock(mutex_);
    settings_ = std::move(settings);
  }

  void stop(Clock::duration grace) {
    if (stopping_) return;
    const auto deadline = Clock::now() + grace;
    const std::weak_ptr<void> earlier = replace_era(std::make_shared<bool>());
    wait_until(deadline, [&] { return earlier.expired(); });
    const std::weak_ptr<void> later = replace_era(nullptr);
    wait_until(deadline, [&] { return later.expired(); });

    stopping_ = true;
    loops_[0]->post([this] {
      ErrorCode ignored;
      acceptor_->close(ignored);
      pause_->cancel();
    });
    for (const auto& loop : loops_)
      loop->for_each_connection(
          [](OpenChannel& each) { each.cut("the server stopped before the reply was whole"); });
    wait_until(Clock::now() + kTimeToSayGoodbye, [this] { return open_ == 0; });
    for (const auto& loop : loops_) loop->for_each_connection(&OpenChannel::drop);
    for (const auto& loop : loops_) {
      loop->network.stop();
      loop->helpers.stop();
      loop->offloaded.clear();  // whose calls hold their loop
    }
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }
  int connections() const { return open_; }

 private:
  static constexpr auto kTimeToSayGoodbye = std::chrono::seconds(1);

  static void wait_until(Clock::time_point deadline, const std::function<bool()>& done) {
    while (!done() && Clock::now() < deadline) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }

  std::function<void(OpenChannel&)> forgetting(EventLoop& loop) {
    return [this, &loop](OpenChannel& closed) {
      loop.connections.erase(&closed);
      --open_;
    };
  }

  std::shared_ptr<void> present_era() {
    const std::lock_guard lock(mutex_);
    return era_;
  }

  std::shared_ptr<void> replace_era(std::shared_ptr<void> next) {
    const std::lock_guard lock(mutex_);
    return std::exchange(era_, std::move(next));
  }

  // Takes all that wait. With one a turn, a busy loop would leave newcomers in the kernel's queue, where
  // nobody knows whose they are.
  void accept() {
    if (stopping_) return;
    ErrorCode error;
    for (int taken = 0; taken < SOMAXCONN; ++taken) {
      const auto& loop = loops_[accepted_ % loops_.size()];
      const auto socket = std::make_shared<Tcp::socket>(loop->network.context());
      acceptor_->accept(*socket, error);
      if (error) break;
      ++accepted_;
      loop->post([this, loop, socket] {
        if (!stopping_) adopt(loop, std::move(*socket));
      });
    }
    const auto again = [this](const ErrorCode&) { accept(); };
    if (!error) return loops_[0]->post([this] { accept(); });
    if (error == asio::error::would_block || error == asio::error::connection_aborted)
      return acceptor_->async_wait(Tcp::acceptor::wait_read, again);
    // Most likely out of files: trying again at once would spin.
    spdlog::warn("can't accept an HTTP connection: {}", error.message());
    pause_->expires_after(std::chrono::milliseconds(250));
    pause_->async_wait(again);
  }

  void adopt(const std::shared_ptr<EventLoop>& loop, Tcp::socket socket) {
    // A child process that inherited the socket would keep the connection open.
    fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    ++open_;
    std::unique_lock lock(mutex_);
    Connection::Owner owner{settings_,
                            handler_,
                            loop,
                            seats_,
                            [this] { return present_era(); },
                            forgetting(*loop),
                            std::bind_front(&EventLoop::pace, loop.get())};
    lock.unlock();
    const auto connection = std::make_shared<Connection>(std::move(socket), std::move(owner));
    loop->connections.emplace(connection.get(), connection);
    connection->start();
  }

  const ServerOptions options_;  // as it began
  const std::shared_ptr<Room> seats_ = std::make_shared<Room>(0);
  Handler handler_;
  std::vector<std::shared_ptr<EventLoop>> loops_;
  std::optional<Tcp::acceptor> acceptor_;
  std::optional<asio::steady_timer> pause_;
  Tcp::endpoint endpoint_;
  size_t accepted_ = 0;
  std::atomic<size_t> submitted_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> open_ = 0;
  std::mutex mutex_;  // guards the next two
  std::shared_ptr<const ConnectionSettings> settings_;
  std::shared_ptr<void> era_ = std::make_shared<bool>();  // each request holds the one in which it began
};

void check_certificate(const std::filesystem::path& certificate, const std::filesystem::path& private_key) {
  load_certificate({.certificate = certificate, .private_key = private_key});
}

Server::Server(const ServerOptions& options) : state_(std::make_unique<State>(options)) { state_->listen(); }
Server::~Server() = default;

void Server::start(Handler handler) { state_->start(std::move(handler)); }
Task Server::submit(LocalRequest request) { return state_->submit(std::move(request)); }
void Server::configure(const ServerOptions& options) { state_->configure(options); }

void Server::stop(Clock::duration grace) { state_->stop(grace); }

uint16_t Server::port() const { return state_->endpoint().port(); }
bool Server::loopback_only() const { return port() == 0 || is_loopback(state_->endpoint().address()); }
int Server::connections() const { return state_->connections(); }

}  // namespace troupe::http
