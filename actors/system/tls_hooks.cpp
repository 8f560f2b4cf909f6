#include "actors/system/tls_hooks.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <ctime>
#include <mutex>

namespace troupe {
namespace {

constexpr int kHandshakeSeconds = 3;

thread_local bool hooking = false;

// A socket's callback argument is when its client's handshake began, or 0 if none is under way.
void set_handshake_start(BIO* socket, std::time_t start) {
  BIO_set_callback_arg(socket, reinterpret_cast<char*>(start));
}

long after_socket_call(BIO* socket, int operation, const char*, size_t, int, long, int result, size_t*) {
  const bool moved_data =
      operation == (BIO_CB_READ | BIO_CB_RETURN) || operation == (BIO_CB_WRITE | BIO_CB_RETURN);
  if (!moved_data || result > 0 || !BIO_should_retry(socket)) return result;
  ERR_clear_error();
  // A client that has sent nothing has had its time already: see accept_only_speakers().
  const auto start = reinterpret_cast<std::time_t>(BIO_get_callback_arg(socket));
  if (start != 0 && (BIO_number_read(socket) == 0 || std::time(nullptr) - start > kHandshakeSeconds))
    shutdown(static_cast<int>(BIO_get_fd(socket, nullptr)), SHUT_RDWR);
  return result;
}

// A connection has its socket only once its handshake starts.
void on_state_change(const SSL* connection, int state, int) {
  BIO* socket = SSL_get_rbio(connection);
  if (state & SSL_CB_HANDSHAKE_DONE) set_handshake_start(socket, 0);
  if (!(state & SSL_CB_HANDSHAKE_START) || BIO_get_callback_ex(socket)) return;
  BIO_set_callback_ex(socket, after_socket_call);
  if (SSL_is_server(connection)) set_handshake_start(socket, std::time(nullptr));
}

void on_new_connection(void* connection, void*, CRYPTO_EX_DATA*, int, long, void*) {
  if (hooking) SSL_set_info_callback(static_cast<SSL*>(connection), on_state_change);
}

}  // namespace

void hook_tls_on_this_thread() {
  // CAF gives no access to its connections, but OpenSSL tells a holder of an index of each new one.
  static std::once_flag once;
  std::call_once(once, [] { SSL_get_ex_new_index(0, nullptr, on_new_connection, nullptr, nullptr); });
  hooking = true;
}

}  // namespace troupe
