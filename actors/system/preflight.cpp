#include "actors/system/preflight.h"

#include <netdb.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "runtime/common/error.h"

namespace troupe {

void check_credentials(const client::Credentials& credentials) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> owner(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  const auto require = [](long outcome, const char* role, const std::filesystem::path& file) {
    if (outcome > 0) return;
    const unsigned long error = ERR_get_error();
    const char* cause =
        ERR_SYSTEM_ERROR(error) ? std::strerror(ERR_GET_REASON(error)) : ERR_reason_error_string(error);
    ERR_clear_error();
    refuse("can't use '{}' as the {}: {}", file.string(), role, cause ? cause : "it is not in PEM form");
  };
  const auto& [authority, certificate, key] = credentials;
  require(SSL_CTX_load_verify_file(context, authority.c_str()), "cluster's authority", authority);
  require(SSL_CTX_use_certificate_chain_file(context, certificate.c_str()), "certificate", certificate);
  require(SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM), "certificate's key", key);
  require(SSL_CTX_check_private_key(context), "certificate's key", key);
  require(SSL_CTX_build_cert_chain(context, 0), "certificate of this cluster", certificate);
}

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
