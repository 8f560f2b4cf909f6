#include "cluster/host/network.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <random>

#include "runtime/common/error.h"

namespace troupe {
namespace {

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Empty if the name is unknown. It may still be one that ssh knows.
AddressList look_up(const Address& address) {
  addrinfo* found = nullptr;
  // IPv4 first: "localhost" also names ::1, which a machine may lack.
  for (const int family : {AF_INET, AF_INET6}) {
    const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
    if (getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found) == 0) break;
  }
  return {found, freeaddrinfo};
}

// Makes a socket for the address and hands both to `attach`, which returns whether it succeeded.
template <class Attach>
Descriptor open_socket(const Address& address, std::string_view action, Attach attach) {
  const AddressList found = look_up(address);
  if (!found) fail(ErrorKind::not_found, "cannot {} {}: the host is unknown", action, address.text());
  Descriptor result(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!result || !attach(result.get(), *found)) {
    const int cause = errno == EINPROGRESS ? ETIMEDOUT : errno;
    fail(ErrorKind::unavailable, "cannot {} {}: {}", action, address.text(), std::strerror(cause));
  }
  return result;
}

std::string numeric_host(const sockaddr* address, socklen_t length) {
  char host[NI_MAXHOST] = "";
  getnameinfo(address, length, host, sizeof host, nullptr, 0, NI_NUMERICHOST);
  return host;
}

// Holds a name for the port until this process ends, so that another that is choosing passes it over.
bool claim_port(uint16_t port) {
  sockaddr_un name{.sun_family = AF_UNIX};
  fmt::format_to(name.sun_path + 1, "troupe-port-{}", port);  // an abstract socket, which has no file
  const int claim = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(claim, reinterpret_cast<sockaddr*>(&name), sizeof name) == 0) return true;
  const bool taken = errno == EADDRINUSE;
  close(claim);
  return !taken;
}

}  // namespace

bool is_this_machine(const std::string& host) { return can_listen_on({host, 0}); }

bool is_loopback(const std::string& host) {
  const AddressList found = look_up({host, 0});
  const std::string numeric = found ? numeric_host(found->ai_addr, found->ai_addrlen) : "";
  return numeric.starts_with("127.") || numeric == "::1";
}

bool is_wildcard(const std::string& host) { return host == "0.0.0.0" || host == "::"; }

Descriptor listen_on(const Address& address) {
  return open_socket(address, "listen on", [](int socket, const addrinfo& where) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    return bind(socket, where.ai_addr, where.ai_addrlen) == 0 && listen(socket, 64) == 0;
  });
}

Descriptor connect_to(const Address& address, std::chrono::seconds timeout) {
  return open_socket(address, "connect to", [&](int socket, const addrinfo& where) {
    const timeval limit{.tv_sec = timeout.count()};
    for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
      setsockopt(socket, SOL_SOCKET, option, &limit, sizeof limit);
    return connect(socket, where.ai_addr, where.ai_addrlen) == 0;
  });
}

bool can_listen_on(const Address& address) {
  try {
    return static_cast<bool>(listen_on(address));
  } catch (const Error&) {
    return false;
  }
}

uint16_t pick_free_port(const std::string& host) {
  listen_on({host, 0});  // says why, if no port would do
  std::random_device random;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const uint16_t port = std::uniform_int_distribution<uint16_t>(15000, 32000)(random);
    if (claim_port(port) && can_listen_on({host, port})) return port;
  }
  fail(ErrorKind::unavailable, "{} has no free port", host);
}

std::string local_host_of(const Descriptor& connection) {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  getsockname(connection.get(), address, &length);
  return numeric_host(address, length);
}

}  // namespace troupe
