#include "actors/system/preflight.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "runtime/common/error.h"

namespace troupe {

void probe(const client::Address& address, std::chrono::milliseconds timeout) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found)) {
    fail(ErrorKind::unavailable, "can't resolve {}: {}", address.host, gai_strerror(error));
  }
  const timeval limit{timeout.count() / 1000, timeout.count() % 1000 * 1000};
  int error = EADDRNOTAVAIL;
  for (const addrinfo* each = found; each && error != 0; each = each->ai_next) {
    const int socket = ::socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    error = ::connect(socket, each->ai_addr, each->ai_addrlen) == 0 ? 0 : errno;
    close(socket);
  }
  freeaddrinfo(found);
  if (error == 0) return;
  fail(ErrorKind::unavailable, "can't connect to {}:{}: {}", address.host, address.port,
       std::strerror(error == EINPROGRESS ? ETIMEDOUT : error));
}

}  // namespace troupe
