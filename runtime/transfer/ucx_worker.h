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

// A UCX context and its one worker, confined to the interface that has the given address.
class UcxWorker {
 public:
  explicit UcxWorker(const SocketAddress& own);

  ucp_worker_h get() const { return worker_.get(); }
  // Sleeps until there may be progress to make, wake() is called, or the time has passed; -1: no limit.
  void wait(int milliseconds);
  // The only call for other threads.
  void wake() { ucp_worker_signal(get()); }

 private:
  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  int events_ = -1;
};

}  // namespace troupe
