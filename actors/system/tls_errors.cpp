#include "actors/system/tls_errors.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <mutex>

namespace troupe {
namespace {

thread_local bool isolating = false;

long after_socket_call(BIO* socket, int operation, const char*, size_t, int, long, int result, size_t*) {
  const bool moved_data =
      operation == (BIO_CB_READ | BIO_CB_RETURN) || operation == (BIO_CB_WRITE | BIO_CB_RETURN);
  if (moved_data && result <= 0 && BIO_should_retry(socket)) ERR_clear_error();
  return result;
}

// A connection has its socket only by then.
void on_state_change(const SSL* connection, int state, int) {
  if (state & SSL_CB_HANDSHAKE_START) BIO_set_callback_ex(SSL_get_rbio(connection), after_socket_call);
}

void on_new_connection(void* connection, void*, CRYPTO_EX_DATA*, int, long, void*) {
  if (isolating) SSL_set_info_callback(static_cast<SSL*>(connection), on_state_change);
}

}  // namespace

void isolate_tls_errors_on_this_thread() {
  // CAF gives no access to its connections, but OpenSSL tells a holder of an index of each new one.
  static std::once_flag once;
  std::call_once(once, [] { SSL_get_ex_new_index(0, nullptr, on_new_connection, nullptr, nullptr); });
  isolating = true;
}

}  // namespace troupe
