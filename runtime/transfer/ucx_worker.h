#pragma once

#include <sys/socket.h>
#include <ucp/api/ucp.h>

#include <memory>
#include <string>

namespace troupe {

struct SocketAddress {
  SocketAddress(const std::string& host, int port);
  ucs_sock_addr_t for_ucx() const { return {reinterpret_cast<const sockaddr*>(&storage), length}; }

  sockaddr_storage storage{};
  socklen_t length = 0;
};

// Throws Error(unavailable) that begins with `what`.
void check_ucx(ucs_status_t status, const std::string& what);

// Such as "tcp" or "rc_mlx5+tcp".
std::string transports_of(ucp_ep_h endpoint);

// The length of a ticket's secret.
inline constexpr size_t kSecretBytes = 16;
std::string new_secret();

// A UCX context and its one worker, confined to the interface that has the given address.
class UcxWorker {
 public:
  // With `unbuffered`, UCX keeps no copy of a send. So when a send has completed, its bytes leave even if
  // nobody drives the worker any more.
  explicit UcxWorker(const SocketAddress& own, bool unbuffered = false);
  ~UcxWorker() { stop(); }

  void on_message(unsigned id, void* argument, ucp_am_recv_callback_t callback);
  // Returns the port. Throws Error(unavailable) that begins with `what`.
  int listen(const SocketAddress& address, ucp_listener_conn_handler_t accept, const std::string& what);
  void reject(ucp_conn_request_h request) { ucp_listener_reject(listener_, request); }
  // Null, after a call of the handler, if it fails at once.
  ucp_ep_h open(ucp_ep_params_t with, ucp_err_handler_t on_failure);

  bool reaches_gpu_memory() const;
  ucp_worker_h get() const { return worker_.get(); }
  // Sleeps until there may be progress to make, wake() is called, or the time has passed; -1: no limit.
  void wait(int milliseconds);
  // The only call for other threads.
  void wake() { ucp_worker_signal(get()); }
  // Closes the port and every connection. Only reaches_gpu_memory() may be called afterwards.
  void stop();

 private:
  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  ucp_listener_h listener_ = nullptr;
  int events_ = -1;
};

}  // namespace troupe
